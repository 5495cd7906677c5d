"""The Debian that .ci/setup.d/shipping.sh caches. Its apt and pip take packages from /srv alone."""

import subprocess

from tests.harness.services import CACHE

DEBIAN = CACHE / "debian"
_CHROOT = """
mount --bind -o ro "$1" "$2/srv"
mount --rbind /dev "$2/dev"
mount -t proc proc "$2/proc"
exec chroot "$2" env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin bash -ec "$3"
"""


def run(*argv, **options):
    """Return what a command prints. It must succeed."""
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def chroot(tree, script):
    """Run a script in a copy of one of the trees, at the host's speed and with no network."""
    private = "unshare", "--mount", "--net", "--pid", "--fork", "--kill-child"
    return run(*private, "sh", "-ec", _CHROOT, "-", DEBIAN / "packages", tree, script)
