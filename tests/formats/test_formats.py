"""What a release stored opens, whole, in every later release."""

import shutil
import ssl

import pytest

from bench import cli as bench
from ska.agent.consumers.credentials import Consumers
from ska.agent.folder import Folder
from ska.errors import KeyUnavailable, Refused
from ska.server import restore
from tests.harness import agree


def test_homes_and_server_still_give_the_stored_keys(on_either):
    stored = on_either
    stored.check_keys()
    with stored.server() as server:
        assert server.audit()[-1].event == "revoked"
    with pytest.raises(KeyUnavailable):
        stored.device("bob").collect("alice", stored.expected["taken"][0])
    with pytest.raises(Refused, match="revoked"):
        stored.device("dave").rekey()


def test_a_pending_call_settles_and_an_open_invite_enrols(on_either):
    bob = on_either.device("bob")
    assert bob.status().pending_call
    bob.rekey()
    agree(on_either.enrol("carol"), bob)


def test_a_backup_restores(stored):
    shutil.rmtree(stored.store.parent)
    assert restore.check(stored.path, stored.backup).devices == 4
    restore.restore(stored.path, stored.backup, clock=stored.clock)
    with stored.server() as server:
        assert restore.confirm(server) == ["alice", "bob"]
    alice = stored.device("alice")
    alice.rekey()
    agree(alice, stored.device("bob"))


def test_a_consumer_is_still_allowed(stored):
    certificate = ssl.PEM_cert_to_DER_cert((stored.folder / "router/cert.pem").read_text())
    assert Consumers(Folder(str(stored.folder / "alice")), "alice").with_certificate(certificate)


def test_a_result_file_makes_a_report(stored):
    folder = stored.folder
    assert bench.main(["report", str(folder / "results.json"), "-o", str(folder / "r.html")]) == 0
    assert "unwrap" in (folder / "r.html").read_text()
