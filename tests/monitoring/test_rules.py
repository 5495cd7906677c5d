"""Each alert fires when it should and not before, as `promtool` judges."""

import json
import re
import subprocess

import pytest

from tests.harness.services import ROOT

RULES = ROOT / "deploy/ska-alerts.yml"
ALERTS = re.findall(r"- alert: (\w+)", RULES.read_text())
FAILING = 'ska_health{instance="a",status="failing"}'
STARTED = 'ska_started_timestamp_seconds{instance="a"}'
SYNCED = 'ska_agent_synced_timestamp_seconds{instance="a"}'
RUN_OUT = 'ska_agent_links_run_out_timestamp_seconds{instance="a"}'


def up(job, instance="a"):
    return f'up{{job="ska-{job}",instance="{instance}"}}'


def requests(outcome):
    return f'ska_requests_total{{instance="a",operation="call",outcome="{outcome}"}}'


def events(alert, outcomes):
    for outcome in outcomes.split():
        yield alert, {requests(outcome): "0x20 1x30", STARTED: "0x50"}, [20, 40], [21, 34]
    # Before the first scrape, and between two scrapes with a restart.
    yield alert, {requests(outcome): "1x30", STARTED: "0x30"}, [16], [0, 14]
    yield alert, {requests(outcome): "1x50", STARTED: "0x20 1230x30"}, [20, 40], [21]
    yield alert, {requests("ok"): "0+5x30", STARTED: "0x30"}, [1, 20], []


# An alert; series with a sample each minute; the minutes at which it is quiet, and fires.
CASES = [
    ("SkaNodeDown", {up("server"): "1 0x9", up("agent"): "0x9"}, [2], [3]),
    ("SkaAgentDown", {up("agent"): "1 0x9", up("server"): "0x9"}, [2], [3]),
    ("SkaNodeFailing", {FAILING: "0 1 0 1x9"}, [1, 3], [4]),
    ("SkaNodeDegraded", {'ska_health{status="degraded"}': "0 1x9"}, [5], [6]),
    (
        "SkaNoNodeServes",
        {up("server"): "1x9", up("server", "b"): "0x9", FAILING: "0x4 1x5"},
        [6],
        [7],
    ),
    ("SkaNoNodeServes", {up("server"): "1 0x9", FAILING: "0 stale"}, [2], [3]),
    ("SkaNoNodeServes", {up("agent"): "1x9"}, [9], []),
    (
        "SkaHalted",
        {'ska_halted{instance="a"}': "0 1 0", 'ska_halted{instance="b"}': "0 1 0"},
        [0, 2],
        [1],
    ),
    *events("SkaPossibleTheft", "cloned stale superseded spent"),
    *events("SkaRequestsFailing", "store vault damaged liboqs failed"),
    ("SkaDevicesNeedConfirming", {'ska_devices{status="waiting"}': "0 2x9"}, [5], [6]),
    ("SkaDevicesNeedConfirming", {'ska_devices{status="active"}': "9x9"}, [9], []),
    ("SkaConnectionsDropped", {"ska_connections_dropped_total": "0 1x19 2+1x20"}, [11, 30], [31]),
    ("SkaAgentNotSyncing", {SYNCED: "0+60x10 600x30"}, [10, 25], [26]),
    ("SkaLinksRunningOut", {SYNCED: "0x40", RUN_OUT: "45000x40"}, [30], [31]),
    ("SkaLinksRunningOut", {SYNCED: "0+60x40", RUN_OUT: "3600x40"}, [30], []),
    ("SkaOutputStale", {'ska_agent_wireguard_fresh{interface="wg0"}': "1 0x9"}, [5], [6]),
    ("SkaOutputProblem", {'ska_agent_file_problem{file="key"}': "0 1x19"}, [10], [11]),
]


def test_each_alert_has_a_case_and_is_in_the_manual():
    assert {alert for alert, _, _, firing in CASES if firing} == set(ALERTS)
    manual = (ROOT / "docs/reference/monitoring.md").read_text()
    assert set(re.findall(r"`(Ska[A-Z]\w+)`", manual)) == set(ALERTS)


def test_promtool_accepts_the_rules(program):
    command = [program("promtool"), "check", "rules", "--lint-fatal", RULES]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_fires_in_time(program, tmp_path, alert):
    def expect(minute, count):
        return {
            "expr": f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": "{}", "value": count}],
        }

    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": each} for name, each in series.items()],
            "promql_expr_test": [expect(at, 0) for at in quiet] + [expect(at, 1) for at in firing],
        }
        for name, series, quiet, firing in CASES
        if name == alert
    ]
    (file := tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(RULES)], "tests": tests})
    )
    done = subprocess.run(
        [program("promtool"), "test", "rules", file], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
