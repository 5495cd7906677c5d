"""What a release stored opens, whole, in every later release."""

import shutil
import ssl

import pytest

from bench import cli as bench
from ska.agent.consumers.credentials import Consumers
from ska.agent.folder import Folder
from ska.errors import KeyUnavailable, Refused
from ska.server import restore
from tests.formats.stored import FIXTURES
from tests.harness import agree

since_format_2 = pytest.mark.parametrize(
    "stored", FIXTURES[1:], ids=lambda path: path.name, indirect=True
)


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


@since_format_2
def test_a_token_enrols_into_its_group_under_the_stored_rules(on_either):
    spoke = on_either.enrol("spoke1", "spoke.token")
    key = agree(spoke, on_either.device("alice"))
    assert key.expires_at <= on_either.clock.now() + 86_400
    with pytest.raises(Refused):
        spoke.session("bob")


@since_format_2
def test_an_admin_invites_and_the_authority_replaces(stored):
    alice = stored.device("alice")
    stored.admin("bob").invite("erin", stored.folder / "erin.invite")
    agree(stored.enrol("erin"), alice)
    with stored.server() as server:
        server.invite("erin", stored.folder / "again.invite", replace=True)
    replacement = stored.enrol("erin", "again.invite")
    alice.sync()
    agree(alice, replacement)


@since_format_2
def test_a_ticket_lets_a_lost_device_rejoin(stored):
    stored.sql("DELETE FROM devices WHERE name = 'alice'")
    alice = stored.device("alice")
    with pytest.raises(Refused, match="confirm"):
        alice.sync()
    with stored.server() as server:
        assert server.confirm(["alice"]) == ["alice"]
    alice.sync()
    agree(alice, stored.device("bob"))


def test_a_consumer_is_still_allowed(stored):
    certificate = ssl.PEM_cert_to_DER_cert((stored.folder / "router/cert.pem").read_text())
    assert Consumers(Folder(str(stored.folder / "alice")), "alice").with_certificate(certificate)


def test_a_result_file_makes_a_report(stored):
    folder = stored.folder
    assert bench.main(["report", str(folder / "results.json"), "-o", str(folder / "r.html")]) == 0
    assert "unwrap" in (folder / "r.html").read_text()
