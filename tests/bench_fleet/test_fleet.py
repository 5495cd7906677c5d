"""`bench fleet`, with a few real devices."""

import json
from urllib.parse import urlsplit

import pytest

from bench.cell import Cell
from bench.cli import main
from bench.fleet.view import sections, sizing

# At this speed a link lives for 86 s, and the agent's pauses are shorter to match.
SMALL = "fleet --devices 16 --spokes 5 --revocations 2 --seconds 1 --speed 3000"


def run(tmp_path, *words):
    file = tmp_path / "results.json"
    assert main([*SMALL.split(), "--homes", str(tmp_path), "-o", str(file), *words]) == 0
    stages = {each["stage"]: each for each in json.loads(file.read_text())["results"]}
    assert [error for each in stages.values() for error in each["errors"]] == []
    assert [len(stages[name]["samples_ms"]) for name in ("revocation", "hub")] == [2, 5]
    assert sum(sum(each["series"].get("keys", [])) for each in stages.values()) > 0
    return stages


def test_a_fleet_hears_of_revocations_and_comes_back_after_a_restart(tmp_path):
    stages = run(tmp_path)
    assert stages["restart"]["samples_ms"] > stages["restart"]["series"]["down_ms"]
    assert stages["set-up"]["series"]["store_bytes"][0] > 16 * 2000
    assert main(["report", str(tmp_path / "results.json"), "--svg", str(tmp_path)]) == 0
    assert (tmp_path / "fleet.svg").exists()


def test_two_nodes_lose_nothing_when_one_is_killed(tmp_path, postgres, monkeypatch):
    url = postgres.create_database()
    assert main(["fleet", "--database", url, "-o", str(tmp_path / "refused.json")]) != 0
    monkeypatch.setenv("PGPASSWORD", password := urlsplit(url).password)
    stages = run(tmp_path, "--database", url.replace(f":{password}", ""))
    assert stages["kill"]["series"]["losses"] == [0]


def cell(stage, ms=1, **measures):
    params = {"stage": stage, "nodes": 1, "devices": 100, "spokes": 9, "speed": 1}
    made = Cell("fleet", params, info={"requests": {}})
    made.add(ms, **measures)
    return made


def test_the_sizing_follows_from_the_runs_own_figures():
    costs = {"watch_ms": 0.45, "sync_ms": 5.4, "rekey_ms": 7.56, "renewal_ms": 17.28}
    stages = {
        "set-up": cell("set-up", store_bytes=1e6, **costs),
        "start": cell("start", idle_memory_bytes=50e6),
        "steady": cell("steady", memory_bytes=55e6),
    }
    cores, memory, store = sizing(stages, 1_000_000)
    assert cores == pytest.approx({"watch": 10, "sync": 20, "rekey": 0.1, "renewal": 0.2})
    assert (memory, store) == (50e9, 10e9)


def test_a_slow_stage_a_peer_that_never_hears_and_a_failed_key_each_fail():
    hub = cell("hub", 100)
    hub.fail("a peer never heard of the revocation")
    [section] = sections([cell("revocation", 1500), hub, cell("restart", 9000, failed_keys=1)])
    verdicts = [row[-1] for row in section.tables[0].rows]
    assert verdicts == ["fail", "pass", "fail", "pass", "fail", "pass"]
