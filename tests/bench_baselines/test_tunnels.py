"""The part `tunnels`, at a short period. Rosenpass takes too long to build, and to rotate."""

import json
import shutil

import pytest

from bench.baselines import agent_hub, tunnels
from bench.cli import main
from tests.agent.network import namespace


@pytest.fixture
def run(monkeypatch, tmp_path):
    namespace().close()
    which = shutil.which
    monkeypatch.setattr(
        shutil, "which", lambda name, **where: None if name == "rosenpass" else which(name, **where)
    )
    monkeypatch.setattr(tunnels, "PERIOD", 1)

    def run():
        output = tmp_path / "peers.json"
        main(["peers", "--part", "tunnels", "--tunnels", "2", "--runs", "1", "-o", str(output)])
        return {cell["work"]: cell for cell in json.loads(output.read_text())["results"]}

    return run


def test_both_hubs_are_measured_and_rosenpass_is_named_as_missing(run, capsys):
    cells = run()
    assert set(cells) == {"hub-busy", "hub-idle"}
    for cell in cells.values():
        (cpu_ms,) = cell["samples_ms"]
        assert cpu_ms > 0
        assert [target["result"] for target in cell["targets"]] == ["not measured"]
    assert "cargo install --locked rosenpass@0.2.3" in capsys.readouterr().out


def test_a_hub_with_a_tunnel_that_gets_no_key_has_no_figure(run, monkeypatch):
    start = agent_hub.AgentHub.start_spoke
    monkeypatch.setattr(agent_hub.AgentHub, "start_spoke", lambda hub, n: n and start(hub, n))
    monkeypatch.setattr(tunnels, "_PATIENCE_SECONDS", 1)
    cell = run()["hub-busy"]
    assert cell["samples_ms"] == []
    assert "of 2 tunnels got a new key" in cell["errors"][0]
