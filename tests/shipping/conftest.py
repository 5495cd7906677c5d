import os
import shutil
import subprocess

import pytest

from tests.harness.services import ROOT
from tests.shipping.debian import DEBIAN


@pytest.fixture(scope="package", autouse=True)
def _debian():
    if os.geteuid() != 0 or not (DEBIAN / "recipe").exists():
        pytest.skip("needs root, QEMU, Buildah and a Debian tree: run .ci/setup.d/shipping.sh")


@pytest.fixture(scope="package")
def clone(tmp_path_factory):
    """What a clone would hold if the work tree were committed."""
    folder = tmp_path_factory.mktemp("clone")
    listing = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder
