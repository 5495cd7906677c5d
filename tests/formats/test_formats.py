"""What a release stored opens, whole, in every later release."""

import json
import shutil
import ssl
import time
from pathlib import Path

import pytest

from bench import cli as bench
from ska import Device
from ska.agent.consumers.certificates import Consumers
from ska.agent.folder import Folder
from ska.device.transport.https import Https
from ska.errors import KeyUnavailable, Refused
from ska.server import Server, restore
from ska.server.service.answers import Service
from tests.core.support import agree


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v[0-9]*")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    """A copy of a fixture, at the time when it was made, with its server in this process."""
    folder = shutil.copytree(request.param, tmp_path / "stored")
    expected = json.loads((folder / "expected.json").read_text())
    monkeypatch.setattr(time, "time", lambda: expected["time"])

    def exchange(_, message, patience):
        with Server.open(folder / "server") as server:
            return Service(server).answer(message).body

    monkeypatch.setattr(Https, "exchange", exchange)
    return folder, expected


def test_homes_and_server_still_give_the_stored_keys(stored):
    folder, expected = stored
    alice, bob = Device.open(folder / "alice"), Device.open(folder / "bob")
    with Server.open(folder / "server") as server:
        for kind, end, issuer in (
            ("held", bob, "alice"),
            ("offered", alice, "bob"),
            ("server", server, "alice"),
        ):
            assert end.collect(issuer, expected[kind][0]).reveal().hex() == expected[kind][1]
        assert server.audit()[-1].event == "revoked"
    with pytest.raises(KeyUnavailable):
        bob.collect("alice", expected["taken"][0])
    with pytest.raises(Refused, match="revoked"):
        Device.open(folder / "dave").rekey()


def test_a_pending_call_settles_and_an_open_invite_enrols(stored):
    folder, _ = stored
    bob = Device.open(folder / "bob")
    assert bob.status().pending_call
    bob.rekey()
    agree(Device.enroll(folder / "carol.invite", folder / "carol"), bob)


def test_a_backup_restores(stored):
    folder, _ = stored
    shutil.rmtree(folder / "server/store")
    restore.restore(folder / "server", folder / "store.backup")
    with Server.open(folder / "server") as server:
        assert restore.confirm(server) == ["alice", "bob"]
    alice = Device.open(folder / "alice")
    alice.rekey()
    agree(alice, Device.open(folder / "bob"))


def test_a_consumer_is_still_allowed(stored):
    folder, _ = stored
    certificate = ssl.PEM_cert_to_DER_cert((folder / "router/cert.pem").read_text())
    assert Consumers(Folder(str(folder / "alice")), "alice").allows(certificate)


def test_a_result_file_makes_a_report(stored):
    folder, _ = stored
    assert bench.main(["report", str(folder / "results.json"), "-o", str(folder / "r.html")]) == 0
    assert "unwrap" in (folder / "r.html").read_text()
