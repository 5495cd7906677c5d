"""P16. The thief has a copy of a home, and every offer and part that the server ever held."""

from itertools import product

import pytest

from ska.protocol import identity, links
from ska.protocol.crypto.secret import Secret
from ska.protocol.scheme import SCHEMES
from ska.server.service.operations import Operations
from ska.server.store.links import Links
from tests.core.thief import candidates, haul, yields
from tests.fleet.support import DAY, HOUR
from tests.harness import agree

KEMS = SCHEMES["hybrid"].kems


@pytest.fixture
def hoard(site, monkeypatch):
    """The server keeps each offer, with its part, for good."""
    kept, offer = [], Operations._offer

    def keeping(self, call, chain):
        part = offer(self, call, chain)
        kept.append((links.unverified_offer(call.signed), Secret(part)))
        return part

    monkeypatch.setattr(Operations, "_offer", keeping)
    return kept


class Thief:
    """It tries whatever in the files has a key's length, and does not trust their structure."""

    def __init__(self, home, hoard):
        self._blobs, self._hoard = haul(home), hoard

    def gets(self, key):
        secrets = candidates(self._blobs)
        sized = ([Secret(blob) for blob in set(self._blobs) if len(blob) == n] for n in (64, 32))
        offers = [each for each in self._hoard if each[0].span.id == int(key.id[:8], 16)]
        assert offers
        for (offer, part), privates in product(offers, product(*sized)):
            found = identity.decapsulate_with(KEMS, privates, offer.ciphertexts)
            secrets.add(links.peer_link(offer, found, part).nodes.reveal()[4:])
        return yields(secrets, key)


def test_p16_a_home_copied_before_a_rekey_by_hand_yields_no_key_issued_after_it(site, pair, hoard):
    alice, bob = pair
    agree(alice, bob), agree(bob, alice)
    thief = Thief(bob.home, hoard)
    assert thief.gets(agree(alice, bob))
    assert thief.gets(agree(bob, alice))
    bob.rekey()
    alice.sync()
    for wait in (0, 3 * DAY):
        site.time.advance(wait)
        assert not thief.gets(agree(alice, bob))
        assert not thief.gets(agree(bob, alice))


def test_p16_a_listening_thief_keeps_up_until_the_scheduled_rekey_and_no_longer(site, pair, hoard):
    alice, bob = pair
    thief = Thief(bob.home, hoard)
    assert thief.gets(agree(alice, bob))
    site.time.advance(DAY)
    for device in (bob, alice):
        device.sync()
    alice.renew("bob")
    for device in (bob, alice):
        device.sync()
    assert not thief.gets(agree(alice, bob))


def test_p16_a_home_copied_after_a_rekey_yields_no_key_that_was_collected(site, pair, hoard):
    alice, bob = pair
    taken, issued = agree(alice, bob), agree(bob, alice)
    assert Thief(bob.home, hoard).gets(taken)
    bob.rekey()
    thief = Thief(bob.home, hoard)
    assert not thief.gets(taken)
    assert not thief.gets(issued)


def test_p16_a_prekey_goes_within_a_lifetime_whatever_the_server_says(
    site, pair, hoard, monkeypatch
):
    alice, bob = pair
    taken = agree(alice, bob)
    monkeypatch.setattr(Links, "oldest_prekey", lambda *_: 0)
    bob.rekey()
    assert Thief(bob.home, hoard).gets(taken)
    for _ in range(links.DEFAULT_LIFETIME // HOUR - 1):
        site.time.advance(HOUR)
        bob.sync()
    assert not Thief(bob.home, hoard).gets(taken)


def test_p16_a_server_cannot_bring_an_issuer_back_to_a_stolen_prekey(
    site, pair, hoard, monkeypatch
):
    alice, bob = pair
    bob.rekey()
    thief, shown, lookup = Thief(bob.home, hoard), [], Operations._lookup

    def showing_the_first(self, call):
        if call.peer != "bob":
            return lookup(self, call)
        shown.append(found := lookup(self, call))
        return found if len(shown) == 2 else found._replace(prekey=shown[0].prekey)

    monkeypatch.setattr(Operations, "_lookup", showing_the_first)
    assert thief.gets(agree(alice, bob))
    bob.rekey()
    for _ in range(2):
        alice.rekey()
        assert not thief.gets(agree(alice, bob))
    assert len(shown) == 3
