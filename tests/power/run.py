"""Record stories once, then cut the power at each point of the record and judge what is left."""

import pickle
import shutil
import tempfile
from collections import Counter, defaultdict
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from random import Random

import pytest

from tests.harness import uml
from tests.power import disk, guest
from tests.power.judge import judge
from tests.power.secrets import add_erased
from tests.power.site import MACHINES
from tests.power.stories import CONTROLS, STORIES

_LOG_BYTES = 1 << 30
_MODULES = "drivers/md/dm-mod", "drivers/md/dm-log-writes"


def record(scratch, stories):
    """Leave each machine's disk and log in `scratch`, and return the marks."""
    if not all(map(shutil.which, ("dmsetup", "mke2fs", "e2fsck", "debugfs"))):
        pytest.skip("needs dmsetup and e2fsprogs on the PATH: run .ci/setup.d/power.sh")
    disk.make(scratch / "empty")
    files = []
    for name in MACHINES:
        files += shutil.copy(scratch / "empty", scratch / f"{name}.disk"), scratch / f"{name}.log"
        with files[-1].open("wb") as log:
            log.truncate(_LOG_BYTES)
    options = (f"ubd{number}={file}" for number, file in enumerate(files))
    output = uml.run(scratch, [guest.__name__, scratch, *stories], _MODULES, *options, seconds=900)
    assert (scratch / guest.MARKS).exists(), output
    return pickle.loads((scratch / guest.MARKS).read_bytes())


def cuts(scratch, marks, work, random, tries):
    """Return how many disk states were read, and each cut: its mark, who lost power, the files."""
    folders = {number: str(mark.folder) for number, mark in enumerate(marks) if mark.scene}
    trees, whole, states, found = {}, set(), 0, []
    for name in MACHINES:
        replayed = disk.Disk(scratch / "empty", work, random, tries)
        trees[name] = replayed.replay(disk.read_log(scratch / f"{name}.log"), folders)
        assert replayed.equals(scratch / f"{name}.disk"), "the log lacks writes"
        states += replayed.states
        whole |= replayed.whole
    for number in folders:
        mark = marks[number]
        sure = {name: trees[name][number][0] for name in MACHINES}
        for name in MACHINES:
            for tree in trees[name][number]:
                ways = ("all", sure), (name, mark.live)
                # The many torn states share the two ways between them.
                for who, others in ways if tree in whole else [random.choice(ways)]:
                    found.append((mark, who, tuple((others | {name: tree}).values())))
    return states, found


def run(stories, seed, tries, progress=lambda _: None):
    """Return a report. `tries` is as for `Disk`; with none, a flush is whole or lost."""
    judged, problems, seen = Counter(), defaultdict(Counter), defaultdict(list)
    with (
        tempfile.TemporaryDirectory(prefix="ska-power-") as folder,
        # Only the guest's disks matter, so no sync of this machine's is worth waiting for.
        tempfile.TemporaryDirectory(prefix="ska-power-", dir="/dev/shm") as in_memory,
    ):
        scratch, work = Path(folder), Path(in_memory)
        progress("recording")
        marks = record(scratch, stories)
        progress("replaying")
        for _, story in groupby(marks, attrgetter("folder")):
            add_erased(story, work)
        states, found = cuts(scratch, marks, work, Random(seed), tries)
        for mark, who, trees in found:
            scene = mark.scene
            if mark.promises in seen[trees] or (scene in CONTROLS and not _missed(scene, problems)):
                continue
            seen[trees].append(mark.promises)
            if not judged[scene]:
                progress(f"judging {scene}")
            judged[scene] += 1
            for problem in judge(mark, trees, work):
                if (text := f"with a cut on {who}: {problem}") not in problems[scene]:
                    progress(f"{scene}, {text}")
                problems[scene][text] += 1
    scenes = {scene for story in stories for scene, *_ in STORIES[story] if scene}
    failed = [
        scene
        for scene in sorted(scenes)
        if not judged[scene]
        or (_missed(scene, problems) if scene in CONTROLS else scene in problems)
    ]
    return {"disk_states": states, "judged": judged, "found": problems, "failed": failed}


def _missed(control, problems):
    return [
        each for each in CONTROLS[control][1] if each not in " ".join(problems.get(control, ()))
    ]
