import pytest

from tests.harness.services import require_liboqs


@pytest.fixture
def oqs():
    return require_liboqs()


@pytest.fixture
def serve(deploy):
    """`deploy`, with one running node."""
    return lambda **options: deploy(nodes=1, **options).start()
