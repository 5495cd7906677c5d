import shutil

import pytest

from tests.harness.services import CACHE


@pytest.fixture(scope="session")
def program():
    """Find `prometheus` or `promtool`."""

    def find(name):
        return (
            shutil.which(name, path=CACHE / "prometheus/usr/bin")
            or shutil.which(name)
            or pytest.skip(f"{name} is not installed: run .ci/setup.d/monitoring.sh")
        )

    return find
