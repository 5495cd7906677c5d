"""The emulator, on this kernel and on a real netem under User-Mode Linux."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from scipy import stats

from bench.errors import BenchError
from bench.net import Conditions, NetworkPath
from tests.bench import measure_path
from tests.bench.support import ended, network_state, require_emulation, wait_until
from tests.harness import uml

ROOT = Path(__file__).parents[2]


def measure_under_uml(folder):
    modules = "net/sched/sch_netem", "drivers/net/veth"
    output = uml.run(folder, [measure_path.__name__], modules, nice=-15)
    assert "MEASURED" in output, output
    found = json.loads(output.partition("MEASURED")[2].splitlines()[0])
    assert found["emulator"] == "netem"
    return found


@pytest.fixture(scope="module", params=["this kernel", "netem under UML"])
def measured(request, tmp_path_factory):
    if request.param == "this kernel":
        require_emulation()
        return measure_path.measure()
    return measure_under_uml(tmp_path_factory.mktemp("uml"))


def test_round_trip_is_within_a_millisecond_or_five_per_cent(measured):
    for asked, found in zip(measure_path.RTTS_MS, measured["rtt_ms"], strict=True):
        assert found == pytest.approx(asked, abs=1, rel=0.05)


def test_path_checks_itself_under_every_condition_at_once(measured):
    assert measured["check"] == {
        "emulator": measured["emulator"],
        "measured_rtt_ms": pytest.approx(100, rel=0.05),
    }


def test_jitter_spreads_the_round_trip_to_both_sides(measured):
    low, *_, high = statistics.quantiles(measured["jittered_ms"], n=10)
    assert 19 < min(measured["jittered_ms"]) <= low < 37
    assert high > 43


def test_loss_is_as_asked_in_each_direction(measured):
    low, high = stats.binom.interval(
        1 - 1e-6, measure_path.LOSS_PACKETS, measure_path.LOSS_PCT / 100
    )
    assert all(low <= count <= high for count in measured["lost"]), measured["lost"]
    assert measured["lost_when_ideal"] == 0


def test_rate_is_within_five_per_cent_in_each_direction(measured):
    assert measured["rate_mbit"] == pytest.approx([measure_path.RATE_MBIT] * 2, rel=0.05)


def test_bytes_on_the_wire_are_those_of_the_ip_packets(measured):
    assert measured["bytes"] == [3 * 200 * 1000] * 2


def test_download_past_the_initial_window_takes_one_more_round_trip(measured):
    assert [ms // measure_path.WINDOW_RTT_MS for ms in measured["download_ms"]] == [3, 2]


def test_path_that_misses_its_round_trip_is_refused(monkeypatch):
    require_emulation()
    with NetworkPath() as path:
        apply = path.apply
        monkeypatch.setattr(path, "apply", lambda _: apply(Conditions(rtt_ms=40)))
        with pytest.raises(BenchError, match="not the 30 ms asked for"):
            path.shape(Conditions(rtt_ms=30))


def test_host_is_untouched_and_nothing_outlives_a_killed_run():
    require_emulation()
    before = network_state()
    script = """
import sys
from bench.net import Conditions, NetworkPath
path = NetworkPath()
path.apply(Conditions(30, 5, 10))
print("shaped", flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as run:
        assert run.stdout.readline() == "shaped\n"
        assert network_state() == before
        children = psutil.Process(run.pid).children()
        run.kill()
    wait_until(lambda: all(map(ended, children)))
    assert network_state() == before


def test_missing_privileges_are_named():
    require_emulation()
    drop = ["setpriv", "--bounding-set=-sys_admin,-net_admin"]
    script = "from bench.net import NetworkPath; NetworkPath()"
    done = subprocess.run([*drop, sys.executable, "-c", script], capture_output=True, text=True)
    assert "Unavailable: cannot create a network namespace" in done.stderr
    assert "CAP_SYS_ADMIN and CAP_NET_ADMIN" in done.stderr
