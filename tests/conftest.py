import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.harness import Deployment
from tests.harness.services import Cosmian, Postgres
from tests.harness.vaults import KeyFile, SoftHsm, Transit

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_data_directory(tmp_path_factory):
    """`ska init` writes the authority's key there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.delenv("SKA_AUTHORITY", raising=False)
        # Every server here is on loopback.
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        yield


def _fail_if_skipped(report):
    """CI installs every component, so a skip there would hide a broken set-up."""
    if report.skipped and os.environ.get("SKA_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped, although SKA_TEST_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.fixture(scope="session")
def kms(tmp_path_factory):
    """A KMS that tests share, and so must leave running."""
    with Cosmian(tmp_path_factory.mktemp("kms")) as running:
        yield running


@pytest.fixture(scope="session")
def keyfile(tmp_path_factory):
    return KeyFile(tmp_path_factory.mktemp("keyfile"))


@pytest.fixture(scope="session")
def transit(tmp_path_factory):
    with Transit(tmp_path_factory.mktemp("transit")) as running:
        yield running


@pytest.fixture(scope="session")
def pkcs11(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield SoftHsm(tmp_path_factory.mktemp("pkcs11"), patch)


@pytest.fixture(scope="session")
def postgres():
    """A cluster that tests share, and so must leave running."""
    with Postgres() as running:
        yield running


@pytest.fixture
def deploy(request, tmp_path_factory):
    """Make a `Deployment`, on a vault and a database such as "cosmian-postgres"."""
    with ExitStack() as stack:

        def make(kind="embedded-sqlite", **options):
            vault, database = kind.split("-")
            if vault != "embedded":
                options["kms"] = request.getfixturevalue(vault.replace("cosmian", "kms")).config
            if database == "postgres":
                options["database"] = request.getfixturevalue("postgres").create_database()
            return stack.enter_context(Deployment(tmp_path_factory.mktemp("site"), **options))

        yield make


@pytest.fixture
def site(deploy):
    return deploy(allow_classic=True)


@pytest.fixture
def pair(site):
    return site.enrol("alice"), site.enrol("bob")
