"""P19: what the envelope does with no TLS around it."""

import os
from itertools import combinations

import pytest

from ska.errors import AuthenticationFailed, Refused, Unavailable
from ska.protocol import envelope
from ska.protocol.encoding import join
from ska.protocol.envelope import Letter
from ska.protocol.identity import Identity
from ska.protocol.scheme import Terms
from tests.core.support import flipped, opened, state_of
from tests.fleet.support import copy
from tests.harness import agree


def test_p19_an_observer_learns_no_name_id_or_identity(site):
    operator = site.admin("operator-one")
    token = operator.token("gateway", site.file(), uses=1).file
    alice, bob = site.enrol("alice-device"), site.use(token, name="gateway-bob")
    stale = site.open(copy(site, alice.home))
    agree(alice, bob), agree(bob, alice)
    alice.rekey(), bob.sync(), bob.watch(), operator.devices()
    with pytest.raises(Refused, match="asked to rejoin"):
        stale.sync()
    operator.confirm([alice.name]), stale.sync()

    telling = [site.directory.deployment, operator.name.encode()]
    for own in (state_of(alice.home), state_of(bob.home)):
        public = Identity.decode(own.identity)
        telling += [own.name.encode(), Terms.decode(own.terms).device_id, own.fingerprint]
        telling += [key[:16] for key in (*public.kem_keys, *public.signature_keys)]
    telling += [state_of(stale.home).contact.stamp, state_of(stale.home).recovery.ticket]
    seen = b"".join(b"".join(each) for each in site.wire.recording)
    assert not any(each in seen for each in telling)
    inside = b"".join(b"".join(opened(site, *each)) for each in site.wire.recording)
    assert sum(each in inside for each in telling) >= 12


def test_p19_only_the_pass_links_requests_and_a_rekey_replaces_it(site, pair):
    alice, _ = pair
    site.wire.recording.clear()

    def losing(request):
        site.wire.deliver(request)
        site.wire.carry = site.wire.deliver
        raise Unavailable("lost")

    site.wire.carry = losing
    with pytest.raises(Unavailable):
        alice.sync()
    alice.rekey()
    first, again = site.wire.recording[:2]
    assert opened(site, *first) == opened(site, *again)
    passes = [envelope.unverified_pass(request) for request, _ in site.wire.recording]
    assert passes[0] == passes[1] != passes[-1]
    rests = [request[8 + len(passes[0]) :] for request, _ in site.wire.recording]
    rests += [answer for _, answer in site.wire.recording] + [passes[0], passes[-1]]
    pieces = [{each[at : at + 8] for at in range(len(each) - 7)} for each in rests]
    assert not any(one & other for one, other in combinations(pieces, 2))


def test_p19_a_request_without_a_valid_pass_reads_no_store(site, pair, deploy, monkeypatch):
    elsewhere = deploy()
    elsewhere.enrol("alice")
    pair[0].sync()
    good, own = site.wire.recording[-1][0], state_of(pair[0].home)
    guess = envelope.door_key(own.signature_keys[0])
    strangers = [b"", os.urandom(200), join(os.urandom(80), os.urandom(80)), good[:-1], good + b"0"]
    strangers += [flipped(good, at) for at in range(len(good))]
    strangers += [elsewhere.wire.recording[0][0]]
    strangers += [
        envelope.create_request(own.recovery.sealed_pass, guess, Letter(b"", b""), os.urandom)
    ]

    def touched(*_, **__):
        raise LookupError("the store was read")

    for way in ("reading", "writing"):
        monkeypatch.setattr(site.directory.store.database, way, touched)
    for request in strangers:
        with pytest.raises(AuthenticationFailed):
            site.service.answer(request)
    with pytest.raises(LookupError):
        site.service.answer(good)
