from contextlib import ExitStack, closing

import pytest

from ska.device.transport.https import Https
from ska.server.service.answers import Service
from tests.harness.services import Cosmian, Postgres
from tests.operations.support import Site


@pytest.fixture(scope="package")
def kms(tmp_path_factory):
    with Cosmian(tmp_path_factory.mktemp("kms")) as service:
        yield service


@pytest.fixture(scope="package")
def postgres():
    with Postgres() as service:
        yield service


@pytest.fixture
def make_site(request, tmp_path_factory):
    with ExitStack() as stack:

        def make(kind="embedded-sqlite", **settings):
            vault, store = kind.split("-")
            if vault == "cosmian":
                settings["kms"] = request.getfixturevalue("kms").config
            if store == "postgres":
                settings["database"] = request.getfixturevalue("postgres").create_database()
            return stack.enter_context(closing(Site(tmp_path_factory.mktemp("site"), **settings)))

        yield make


@pytest.fixture
def connect(monkeypatch):
    """Carry every device's messages straight to a site's service, which stays up like a worker."""

    def to(site):
        service = Service(site.server)
        monkeypatch.setattr(Https, "exchange", lambda _, data, __: service.answer(data).body)
        return site

    return to


@pytest.fixture(params=["embedded-sqlite", "cosmian-postgres"])
def site(request, make_site, connect):
    return connect(make_site(request.param))


@pytest.fixture
def plain(make_site, connect):
    return connect(make_site())
