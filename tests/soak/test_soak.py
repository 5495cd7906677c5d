import json
import subprocess
import sys

import pytest

from tests.harness.services import ROOT
from tests.soak.__main__ import CANNOT_RUN
from tests.soak.load import Ledger


@pytest.mark.timeout(900)
def test_short_soak_meets_every_kind_of_fault_and_ends_clean():
    argv = [sys.executable, "-m", "tests.soak", "--devices=10", "--keys=5000", "--faults=20"]
    argv.append("--cores=2")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=ROOT, text=True, **pipes) as process:
        try:
            output, errors = process.communicate()
        finally:
            # Not a kill: it has servers to stop.
            process.terminate()
    if process.returncode == CANNOT_RUN or errors.startswith("unshare:"):
        pytest.skip(errors)
    assert process.returncode == 0, output + errors
    report = json.loads(output)
    assert (report["devices"], len(report["faults"]), report["problems"]) == (10, 20, [])
    assert report["agreed"] >= 5000


def test_ledger_notices_repeats_and_mismatches():
    ledger = Ledger()
    ledger.issued([("a", "01"), ("b", "02")])
    ledger.collected(["a"], [("a", "01")])
    assert (ledger.counts["repeated"], ledger.counts["mismatched"]) == (0, 0)
    ledger.issued([("c", "01")])
    ledger.collected(["a", "b"], [("a", "01"), ("b", "03")])
    assert (ledger.counts["repeated"], ledger.counts["mismatched"]) == (2, 1)
