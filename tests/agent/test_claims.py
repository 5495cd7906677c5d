"""The operation `claims`, against the real service in this process."""

import pytest

from ska.device import exchanges
from ska.errors import SkaError
from ska.protocol import claims
from ska.protocol.claims import GATE, WIREGUARD, Claim
from ska.server.store.rows import ClaimRow

KEY = bytes(range(32))
SEARCH = [Claim(WIREGUARD, "", KEY)]


def claim(device):
    return device.claims([Claim(WIREGUARD, device.name, KEY)], [])


def owner(asker):
    return [found.name for found in asker.claims([], SEARCH).verified]


def test_the_first_claim_stands_until_it_is_withdrawn_or_revoked(deploy):
    site = deploy()
    hub, bob, carol = map(site.enrol, ("hub", "bob", "carol"))
    assert owner(hub) == []
    assert not claim(bob).contested
    assert claim(carol).contested
    assert owner(hub) == ["bob"]
    assert ("claim contested", "carol") in site.events()

    bob.claims([], [])
    assert not claim(carol).contested
    assert owner(hub) == ["carol"]
    site.server.revoke("carol")
    assert owner(hub) == []
    assert not claim(bob).contested


def test_a_gate_key_is_found_by_name_and_sent_only_if_it_is_news(deploy):
    site = deploy()
    alice, bob = site.enrol("alice"), site.enrol("bob")
    gate, before = Claim(GATE, "bob", KEY), bob.gate_key()
    bob.claims([gate], [])
    assert alice.claims([], [Claim(GATE, "bob", b"")]).verified == [gate]
    assert alice.claims([], [gate]).verified == []
    bob.rekey()
    assert bob.gate_key() == before != alice.gate_key()


def test_nobody_claims_in_another_name_or_learns_of_another_group(deploy):
    site = deploy()
    alice, bob = site.enrol("alice", groups=["north"]), site.enrol("bob", groups=["south"])
    with pytest.raises(SkaError):
        alice.claims([Claim(WIREGUARD, "bob", KEY)], [])
    assert not claim(bob).contested
    assert alice.claims([], SEARCH) == ([], (), [])


def test_a_server_cannot_make_a_claim_for_a_device(deploy, monkeypatch):
    site = deploy()
    hub, bob, carol = map(site.enrol, ("hub", "bob", "carol"))
    caller = carol._caller()
    with caller.turn(10):
        signer, deployment = exchanges.signer(caller.state), caller.terms.deployment
    forged = claims.sign(deployment, signer, Claim(WIREGUARD, bob.name, KEY))
    monkeypatch.setattr("ska.server.service.claiming._row", lambda *_: ClaimRow(b"", b"", forged))
    outcome = hub.claims([], SEARCH)
    assert outcome.verified == []
    assert "not signed by the pinned keys" in outcome.problems[0]
