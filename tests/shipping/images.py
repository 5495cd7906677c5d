"""The Containerfile's images, built and run by Buildah in a chroot, which needs no engine."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.harness.services import Service
from tests.shipping.debian import DEBIAN, run

WRITABLE = "/tmp", "/var/tmp", "/etc/ska", "/home/ska", "/var/lib/ska", "/var/lib/ska-server"


@contextmanager
def built(clone, folder):
    """Yield the images by name. Their storage is the folder."""
    storage = "--storage-driver=overlay", f"--root={folder}/root", f"--runroot={folder}/run"
    buildah = "buildah", *storage
    try:
        _build(buildah, clone)
        yield {name: Image(buildah, name) for name in ("ska-server", "ska-agent")}
    finally:
        run(*buildah, "rm", "--all")
        run(*buildah, "rmi", "--all", "--force")


def _build(buildah, clone):
    base = run(*buildah, "from", "scratch").strip()
    run(*buildah, "copy", base, DEBIAN / "base", "/")
    run(*buildah, "commit", "--rm", base, "base")
    for target in "server", "agent":
        run(
            *("unshare", "--net", *buildah, "build", "--isolation=chroot", "--format=docker"),
            *("--layers", "--pull-never", "--build-arg=BASE=base"),
            *(f"--volume={DEBIAN}/packages:/srv:ro", f"--target={target}", f"--tag=ska-{target}"),
            clone,
        )


class Image:
    def __init__(self, buildah, name):
        self.buildah = buildah
        self.config = json.loads(run(*buildah, "inspect", "--type=image", name))["Docker"]["config"]
        self.container = run(*buildah, "from", "--pull-never", name).strip()
        self.root = Path(run(*buildah, "mount", self.container).strip())

    def volume(self, folder, target):
        """As an engine does, start a new volume as a copy of the folder that it covers."""
        if not folder.exists():
            run("cp", "-a", f"{self.root}{target}", folder)
        return folder


class Container(Service):
    """Runs in a network namespace. `mounts` has a folder and a mode for each path in the image."""

    def __init__(self, image, space, mounts, logs):
        super().__init__(logs)
        self.image, self.space = image, space
        # Buildah has no read-only root, so cover each place that the image's user could write to.
        mounts = {path: (f"{image.root}{path}", "ro") for path in WRITABLE} | mounts
        self._prefix = [
            *(*image.buildah, "run", "--isolation=chroot", "--cap-drop=ALL"),
            *(f"--volume={folder}:{path}:{mode}" for path, (folder, mode) in mounts.items()),
            *(image.container, "--"),
        ]

    def run(self, *argv, input=""):
        with self.space.entered():
            return run(*self._prefix, *argv, input=input)

    def ska(self, *words, **options):
        return self.run(*self.image.config["Entrypoint"], *words, **options)

    def health(self):
        """Return the health check's exit status and output."""
        kind, *argv = self.image.config["Healthcheck"]["Test"]
        assert kind == "CMD"
        with self.space.entered():
            done = subprocess.run([*self._prefix, *argv], capture_output=True, input="", text=True)
        return done.returncode, done.stdout

    def spawn(self, **streams):
        argv = *self.image.config["Entrypoint"], *self.image.config["Cmd"]
        with self.space.entered():
            return subprocess.Popen([*self._prefix, *argv], **streams)

    def ready(self):
        return self.health()[0] == 0

    def main_process(self):
        family = psutil.Process(self.process.pid).children(recursive=True)
        return next(process for process in family if process.name() == "ska")
