"""Under User-Mode Linux: play stories on disks whose writes are logged, and mark the logs."""

import copy
import fcntl
import os
import pickle
import struct
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

from tests.power.disk import SECTOR, SIZE, read_tree
from tests.power.site import MACHINES, Mark, Promises, Site
from tests.power.stories import CONTROLS, STORIES

MARKS = "marks"
# ext4 would otherwise make up for a missing sync: by a timer, or when a file is renamed.
OPTIONS = "noatime,noauto_da_alloc,commit=3600"
_DM_TARGET_MSG = 0xC138FD0E
_DM_IOCTL = struct.Struct("=3I2I28x128s136x")


def run(*words):
    subprocess.run(list(map(str, words)), check=True, env=os.environ | {"DM_DISABLE_UDEV": "1"})


class Recorder:
    def __init__(self, scratch):
        self.marks = []
        self._scratch = scratch
        self._control = os.open("/dev/mapper/control", os.O_RDWR)

    def play(self, number, story):
        folders = {name: self._scratch / name / str(number) for name in MACHINES}
        for folder in folders.values():
            folder.mkdir()
        scene = None

        def mark(is_done=False):
            """Say what holds from here to the next mark, and what the files are now."""
            self._log(len(self.marks))
            live = {name: read_tree(folder) for name, folder in folders.items()}
            promised = copy.deepcopy(site.promises)
            self.marks.append(Mark(number, scene, is_done, promised, live, site.clock.now()))

        first = Promises(unfinished=("init",))
        with Site(folders, first, handover=lambda: scene and mark()) as site:
            for following, *commands in (*STORIES[story], (None,)):
                # The stage is set on disk. And what a scene leaves in the cache may land in part.
                if not (scene and following):
                    os.sync()
                scene = following
                mark()
                with CONTROLS[scene][0](site) if scene in CONTROLS else nullcontext():
                    for verb, *arguments in commands:
                        site.begin(verb, *arguments)
                        if scene:
                            mark()
                        site.perform(verb, *arguments)
                        mark(is_done=verb != "kill")

    def _log(self, number):
        """What `dmsetup message` does, as a process costs the guest too much."""
        message = bytes(8) + f"mark {number}\0".encode()
        for name in MACHINES:
            sizes = _DM_IOCTL.size + len(message), _DM_IOCTL.size
            request = _DM_IOCTL.pack(4, 0, 0, *sizes, name.encode()) + message
            fcntl.ioctl(self._control, _DM_TARGET_MSG, request)


def main(scratch, *stories):
    scratch = Path(scratch)
    # This machine's files are read-only, all but this folder.
    run("mount", "-t", "hostfs", "-o", scratch, "none", scratch)
    Path("/proc/sys/vm/dirty_writeback_centisecs").write_text("0")
    for name, disk, log in zip(MACHINES, "ace", "bdf", strict=True):
        table = f"0 {SIZE // SECTOR} log-writes /dev/ubd{disk} /dev/ubd{log}"
        run("dmsetup", "create", name, "--table", table)
        (scratch / name).mkdir()
        run("mount", "-t", "ext4", "-o", OPTIONS, f"/dev/mapper/{name}", scratch / name)
    recorder = Recorder(scratch)
    for number, story in enumerate(stories):
        recorder.play(number, story)
    for name in MACHINES:
        run("umount", scratch / name)
        run("dmsetup", "remove", name)
    with (scratch / MARKS).open("wb") as file:
        pickle.dump(recorder.marks, file)
        file.flush()
        os.fsync(file.fileno())


if __name__ == "__main__":
    main(*sys.argv[1:])
