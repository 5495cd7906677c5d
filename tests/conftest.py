import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
