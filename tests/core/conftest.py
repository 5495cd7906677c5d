import pytest

from tests.harness import Deployment


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """A real `ska serve` with two workers, shared by a module."""
    with Deployment(tmp_path_factory.mktemp("live"), 1, workers=2) as deployment:
        yield deployment.start()
