import contextlib

import pytest

from tests.components.deployment import Deployment
from tests.harness.services import Cosmian, Postgres, require_liboqs


@pytest.fixture(scope="session")
def kms(tmp_path_factory):
    """A KMS that tests share, and so must leave running."""
    with Cosmian(tmp_path_factory.mktemp("kms")) as running:
        yield running


@pytest.fixture(scope="session")
def postgres():
    """A cluster that tests share, and so must leave running."""
    with Postgres() as running:
        yield running


@pytest.fixture
def oqs():
    return require_liboqs()


@pytest.fixture
def deploy(tmp_path):
    """Start a key server, with `Deployment`'s options."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Deployment(tmp_path, **options))
