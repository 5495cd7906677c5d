import json

import pytest

from tests.power.run import run
from tests.power.stories import CONTROLS


@pytest.mark.timeout(1200)
def test_p2_p6_p9_no_cut_of_power_breaks_a_promise_unless_a_sync_is_left_out():
    """One test, so that the guest boots once."""
    report = run(["short", "controls"], seed=1, tries=0)
    assert report["failed"] == [], json.dumps(report, indent=2)
    assert set(report["found"]) == set(CONTROLS)
