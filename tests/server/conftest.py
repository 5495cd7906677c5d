import pytest

from ska.common.addresses import free_port


@pytest.fixture(params=["embedded-sqlite", "cosmian-postgres"])
def site(request, deploy):
    return deploy(request.param)


@pytest.fixture
def plain(deploy):
    return deploy()


@pytest.fixture
def metered(deploy):
    """`deploy`, with one node that has a metrics port."""
    return lambda *kind, **more: deploy(*kind, nodes=1, metrics=f"127.0.0.1:{free_port()}", **more)
