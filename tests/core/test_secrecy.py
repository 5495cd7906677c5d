"""P4 to P8 and P10. Each attack also runs with the one secret that it lacks, and then succeeds."""

import base64
import os
import pickle
import shutil
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import pytest

from ska.device import exchanges, invites, linking
from ska.device.home.folder import Home
from ska.errors import AuthenticationFailed, KeyUnavailable, Refused, SkaError, Unavailable
from ska.protocol import (
    calls,
    envelope,
    exchange,
    identity,
    keyid,
    labels,
    links,
    messages,
    prekeys,
)
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import digest
from ska.protocol.encoding import split
from ska.protocol.envelope import Status
from ska.protocol.identity import Identity
from ska.protocol.messages import Kind
from ska.protocol.observer import NOBODY
from ska.protocol.operations import Fetched, Found
from ska.protocol.scheme import SCHEMES, Cost, Terms
from ska.server import Server
from ska.server.service.operations import Operations
from ska.server.store.database import StoreUnavailable
from ska.server.vault import VaultUnavailable
from tests.core.support import (
    Material,
    answering,
    contents,
    flipped,
    opened,
    state_of,
    with_message,
)
from tests.core.thief import candidates, haul, yields
from tests.fleet.support import DAY, HOUR
from tests.harness import agree

GUESS = Secret(bytes(32))


class RecordedEnrolment:
    """An enrolment on the wire, and an attacker who knows chosen secrets behind it."""

    def __init__(self, site):
        path, material = site.invite("alice"), Material()
        self.invite = invites.read(path)
        self.key = site.use(path, site.scratch / "alice", observer=material).session()
        request, answer = opened(site, *site.wire.recording[0])
        mac_key = messages.invite_mac_key(self.invite.secret)
        public, proposal, _, _ = split(messages.verify(mac_key, request))
        self.fingerprint = identity.fingerprint(public)
        self.proposal = exchange.Proposal.decode(proposal, self.invite.terms)
        self.grant = messages.consume_answer(mac_key, request, answer)
        self.root = Secret(material.seen["root key"][0])
        self.shares = list(map(Secret, material.seen["share"]))
        self.ephemeral = list(map(Secret, material.seen["private key"][-2:]))

    def broken_with(self, shares, ephemeral, prior=None):
        terms = self.invite.terms
        prior = prior or self.invite.secret
        combined = exchange._combine(self.proposal, self.fingerprint, prior, shares)
        derived = exchange.stretch(combined, terms.cost, NOBODY)
        proposed = exchange.Proposed(combined, tuple(ephemeral))
        try:
            found = exchange.consume_grant(terms.scheme, proposed, derived, self.grant, 0, NOBODY)
        except AuthenticationFailed:
            return False
        _, [key] = found.link.collect("alice", [keyid.parse(self.key.id)])
        return key.reveal() == self.key.reveal()


def wrong(secrets, *positions):
    return [Secret(os.urandom(len(s))) if at in positions else s for at, s in enumerate(secrets)]


def test_p4_every_share_and_every_ephemeral_kem_is_needed(site):
    seen = RecordedEnrolment(site)
    assert seen.broken_with(seen.shares, seen.ephemeral)
    for position in range(4):
        assert not seen.broken_with(wrong(seen.shares, position), seen.ephemeral)
    for position in range(2):
        assert not seen.broken_with(seen.shares, wrong(seen.ephemeral, position))
    assert not seen.broken_with(seen.shares, seen.ephemeral, prior=GUESS)


@pytest.mark.parametrize("change", [{"scheme": SCHEMES["quantum"]}, {"cost": Cost(1, 8, 1)}])
def test_p4_even_the_invites_holder_cannot_lower_scheme_or_cost(site, change):
    path = site.invite("alice")
    invite = invites.read(path)
    terms = invite.terms._replace(**change)
    count = len(terms.scheme.wrap_kems)
    terms = terms._replace(wrap_key_ids=terms.wrap_key_ids[:count])
    lowered = site.scratch / "lowered"
    lowered.write_bytes(invite._replace(terms=terms, wrap_keys=invite.wrap_keys[:count]).encode())
    with pytest.raises(SkaError):
        site.use(lowered, site.scratch / "home")
    assert site.server.devices()[0].status == "invited"
    assert site.use(path, site.scratch / "home").status().scheme == "hybrid"


def test_p5_the_invite_the_vault_and_a_recording_reveal_no_key(site):
    seen = RecordedEnrolment(site)
    terms = seen.invite.terms
    with site.directory.store.reading() as records:
        handles = records.wrap_keys.handles(terms.wrap_key_ids)
    inputs = seen.proposal.vault_inputs(terms.scheme)
    unwrapped, _ = site.directory.vault.unwrap([(handles[kem], kem, data) for kem, data in inputs])
    stolen = exchange.combine_shares(
        terms.scheme, seen.proposal, unwrapped, seen.fingerprint, seen.invite.secret
    )
    assert stolen == exchange._combine(
        seen.proposal, seen.fingerprint, seen.invite.secret, seen.shares
    )
    assert not seen.broken_with(seen.shares, wrong(seen.ephemeral, 0, 1))
    loot = haul(site.scratch / "alice")
    assert not any(key.reveal() in blob for key in seen.ephemeral for blob in loot)


def test_p5_not_even_a_vault_that_kept_the_root_key_reveals_one(site):
    seen = RecordedEnrolment(site)
    ciphertexts, span, _, _ = split(seen.grant)
    combined = exchange._combine(seen.proposal, seen.fingerprint, seen.invite.secret, seen.shares)
    derived = exchange.stretch(combined, seen.invite.terms.cost, NOBODY)
    transcript = digest(labels.TRANSCRIPT, combined.digest, ciphertexts, span)
    fresh = identity.decapsulate_with(seen.invite.terms.scheme.kems, seen.ephemeral, ciphertexts)

    def broken_with(*secrets):
        link = exchange._agree(transcript, secrets, links.Span.decode(span), 0).link
        return yields({link.nodes.reveal()[4:]}, seen.key)

    assert broken_with(seen.root, derived, *fresh)
    assert not broken_with(seen.root, derived, GUESS, GUESS)


def readable(site, secrets):
    """The recorded calls that any secret opens, as a chain key now or a few steps on."""
    found = []
    for each in site.wire.recording:
        request, _ = opened(site, *each)
        header = messages.unverified_header(request)
        for secret in secrets:
            for steps in range(4):
                with suppress(AuthenticationFailed):
                    chain = calls.Chain(0, Secret(secret), GUESS).step(steps)
                    found.append(calls.open_request(chain, header, request[29:-32]))
    return found


@pytest.mark.parametrize("victim", [0, 1])
def test_p6_a_stolen_home_and_a_recording_yield_no_earlier_key(site, pair, victim):
    home = pair[victim].home
    at_first = candidates(haul(home))
    first = agree(*pair)
    before = candidates(haul(home))
    second = agree(*pair)
    assert yields(before, second)
    assert readable(site, at_first)

    loot = candidates(haul(home))
    assert not yields(loot, first)
    assert not yields(loot, second)
    assert not readable(site, loot)


def test_p6_a_thief_cannot_fetch_a_collected_offer_again(site, pair):
    alice, bob = pair
    key = agree(alice, bob)
    Path(bob.home, "state", "alice.links").unlink()
    with pytest.raises(KeyUnavailable, match="no live link"):
        bob.collect("alice", key.id)


def stored_offer(site, key):
    with site.directory.store.reading() as records:
        ends = records.devices.named("alice").id, records.devices.named("bob").id
        return records.links.secrets(records.links.rows.get(*ends, keyid.parse(key.id).link))


def test_p7_and_p4_the_server_needs_every_kem_key_of_the_collector(site, pair):
    alice, bob = pair
    key = alice.session("bob")
    signed, part = stored_offer(site, key)
    offer = links.unverified_offer(signed.reveal())
    [own] = state_of(bob.home).prekeys
    secrets = identity.decapsulate_with(SCHEMES["hybrid"].kems, own.keys, offer.ciphertexts)

    def broken_with(secrets, part):
        return yields({links.peer_link(offer, tuple(secrets), part).nodes.reveal()[4:]}, key)

    assert broken_with(secrets, part)
    assert not broken_with(wrong(secrets, 0), part)
    assert not broken_with(wrong(secrets, 1), part)
    assert not broken_with(secrets, GUESS)


@pytest.mark.parametrize(
    "forgery", ["own keys", "first signature", "second signature", "replay", None]
)
def test_p7_after_pinning_the_server_cannot_pose_as_the_issuer(site, pair, monkeypatch, forgery):
    alice, bob = pair
    site.enrol("carol")
    agree(alice, bob)
    own, public = state_of(alice.home), Identity.decode(state_of(bob.home).identity)
    terms, real = Terms.decode(own.terms), exchanges.signer(own)
    theirs, _, their_public = identity.generate(terms.scheme, os.urandom, NOBODY)
    signer = {
        "own keys": theirs,
        "first signature": real._replace(keys=(real.keys[0], theirs.keys[1])),
        "second signature": real._replace(keys=(theirs.keys[0], real.keys[1])),
    }.get(forgery, real)
    span = links.Span.starting(alice.status().keyed_at, 3600, os.urandom)
    addressee = "carol" if forgery == "replay" else "bob"
    prekey = prekeys.verify(terms.deployment, public, b"")
    secrets, signed = links.create_offer(terms, signer, addressee, public, prekey, span)
    link = links.peer_link(links.unverified_offer(signed), secrets, GUESS)
    _, [key] = link.issue("bob", 1, 32, os.urandom)
    for shown in (b"", their_public.encode()) if forgery else (b"",):
        result = Fetched(shown, signed, GUESS.reveal())
        monkeypatch.setattr(Operations, "_fetch", lambda *_, result=result: result)
        with pytest.raises((AuthenticationFailed, Refused)) if forgery else nullcontext():
            assert bob.collect("alice", key.id).reveal() == key.reveal()
    agree(alice, bob)


def test_p7_after_pinning_the_server_cannot_pose_as_the_collector(site, pair, monkeypatch):
    alice, bob = pair
    agree(alice, bob)
    alice.rekey()
    terms = Terms.decode(state_of(bob.home).terms)
    signer, _, impostor = identity.generate(terms.scheme, os.urandom, NOBODY)
    signer = signer._replace(fingerprint=state_of(bob.home).fingerprint)
    found = Found(impostor.encode(), prekeys.create(terms, signer, 1, os.urandom)[1], 60, None, ())
    monkeypatch.setattr(Operations, "_lookup", lambda *_: found)
    with pytest.raises(AuthenticationFailed):
        alice.session("bob")
    found = found._replace(prekey=b"")
    agree(alice, bob)


@pytest.mark.parametrize("rekeys", [False, True])
def test_p2_a_server_that_replays_an_offer_cannot_revive_its_link(site, pair, monkeypatch, rekeys):
    alice, bob = pair
    key = alice.session("bob")
    result = Fetched(b"", *(each.reveal() for each in stored_offer(site, key)))
    bob.collect("alice", key.id)
    bob.rekey_every = DAY if rekeys else 100 * DAY
    for wait in (links.DEFAULT_LIFETIME + 1, 2 * HOUR, 2 * HOUR):
        site.time.advance(wait)
        bob.sync()
    with Home(bob.home).files() as files:
        assert files.links("alice").incoming == ()
    site.server_clock.skew = site.device_clock.skew = -site.time.passed
    monkeypatch.setattr(Operations, "_fetch", lambda *_: result)
    # As when the server names the offer at a sync.
    with bob._caller().turn(9), pytest.raises(SkaError):
        linking.fetch(bob._caller(), "alice", keyid.parse(key.id).link)
    with pytest.raises((KeyUnavailable, Unavailable)):
        bob.collect("alice", key.id)


def test_p8_a_request_that_fails_authentication_changes_nothing(site):
    site.configure(max_call_rate=1_000_000)
    kinds = set()

    def tampering(request):
        before = site.dump()
        positions = [*range(64), *range(64, len(request), 97), *range(-32, 0)]
        forged = [flipped(request, at) for at in positions] + [b"", request[:-1], request + b"0"]
        refusals = set()
        for each in forged:
            with pytest.raises(AuthenticationFailed) as refusal:
                site.service.answer(each)
            refusals.add(str(refusal.value))
        assert len(refusals) == 1
        # Nor does the door key help: the message has its own MAC.
        visit = site.service.door.open(request)
        message = visit.letter.message
        for at in [*range(32), *range(32, len(message), 997), -33, -1]:
            inside = with_message(site, request, flipped(message, at))
            with suppress(AuthenticationFailed):
                answer = site.service.answer(inside).body
                receipt = envelope.open_answer(visit.holder.door_key, inside, answer)
                assert (receipt.status, receipt.answer) == (Status.UNKNOWN, b"")
        assert site.dump() == before
        kinds.add(messages.unverified_header(message).kind)
        return site.wire.deliver(request)

    site.wire.carry = tampering
    alice, bob = site.enrol("alice"), site.enrol("bob")
    alice.rekey()
    agree(alice, bob)
    assert kinds == {Kind.ENROL, Kind.CALL, Kind.REKEY}


def test_p8_the_mac_is_checked_before_any_vault_work(site, monkeypatch):
    used = []
    monkeypatch.setattr(site.directory.vault, "unwrap", used.append)
    site.wire.carry = lambda request: site.wire.deliver(flipped(request, -1))
    with pytest.raises(AuthenticationFailed):
        site.enrol("alice")

    def inside(request):
        message = site.service.door.open(request).letter.message
        site.wire.deliver(with_message(site, request, flipped(message, -1)))
        raise Unavailable("no answer")

    site.wire.carry = inside
    with pytest.raises(Unavailable, match="no answer"):
        site.enrol("bob")
    assert used == []


def test_p8_an_answer_that_fails_authentication_changes_nothing(site, pair):
    alice, bob = pair
    with pytest.raises(Refused):
        alice.session("nobody")
    old = site.wire.recording[-1]
    site.wire.down = True
    with pytest.raises(Unavailable):
        alice.session("bob")

    def kept():
        """All but the note of when the server was last tried, and how that went."""
        files = {path: data for path, data in contents(alice.home).items() if path.stem != "device"}
        state = state_of(alice.home)
        return files, state._replace(contact=(state.contact.standing, state.contact.stamp))

    def inside(at, request):
        return answering(site, request, flipped(opened(site, request, deliver(request))[1], at))

    before, deliver = kept(), site.wire.deliver
    forgeries = [lambda request: request, lambda request: old[1]]
    forgeries += [lambda request: answering(site, request, opened(site, *old)[1])]
    for at in (4, 28, 29, 99, -1):
        forgeries += [lambda request, at=at: flipped(deliver(request), at), partial(inside, at)]
    for site.wire.carry in forgeries:
        with pytest.raises(AuthenticationFailed):
            alice.session("bob")
        assert kept() == before
    site.wire.carry = deliver
    agree(alice, bob)


def test_p8_a_refusal_of_one_request_is_none_of_another(site):
    path = site.invite("alice")
    site.time.passed = 30 * 86_400
    with pytest.raises(Refused, match="expired"):
        site.use(path, site.scratch / "home")
    old = site.wire.recording[0]
    for replay in (lambda _: old[1], lambda r: answering(site, r, opened(site, *old)[1])):
        site.wire.carry = replay
        with pytest.raises(AuthenticationFailed):
            site.use(path, site.scratch / "home")


def test_p10_the_store_alone_holds_no_secret(site):
    unused = invites.read(site.invite("carol"))
    material = Material()
    alice, _ = site.enrol("alice", observer=material), site.enrol("bob")
    _, part = stored_offer(site, alice.session("bob"))
    own = state_of(alice.home)
    chain = own.chain
    with Home(alice.home).files() as files:
        server_link = files.links("server").outgoing.nodes.reveal()[4:]
    secrets = [each.reveal() for each in (unused.secret, part, chain.key, chain.mac_key)]
    secrets += [own.recovery.secret.reveal(), envelope.door_key(chain.mac_key).reveal()]
    secrets += [unused.vouching.voucher.reveal()]
    secrets += [server_link, *material.seen["root key"], *material.seen["share"]]
    secrets += [blob for blob in haul(site.path) if len(blob) in (32, 64)]
    store = b"".join(contents(site.path / "store").values())
    assert b"carol" in store
    assert not any(secret in store for secret in secrets)

    key = alice.session()
    with Server.init(site.scratch / "thief", "https://127.0.0.1:1") as thief:
        pass
    shutil.rmtree(thief.path / "store")
    shutil.copytree(site.path / "store", thief.path / "store")
    # All but the vault.
    for name in ("ca.key", "ca.pem", "store.key"):
        shutil.copy(site.path / name, thief.path)
    with pytest.raises(VaultUnavailable), Server.open(thief.path) as thief:
        thief.collect("alice", key.id)


def test_p10_a_sealed_record_cannot_be_moved_to_another_row(site, pair):
    site.execute("UPDATE devices SET secrets = (SELECT secrets FROM devices WHERE name = 'alice')")
    with pytest.raises(StoreUnavailable, match="record of bob is damaged"):
        pair[1].rekey()


def test_p10_no_repr_or_pickle_holds_a_secret(site):
    path = site.invite("alice")
    alice = site.use(path, site.scratch / "alice")
    invite, key = invites.read(path), alice.session()
    own = state_of(alice.home)
    chain = own.chain
    status = alice.status()
    with site.directory.store.reading() as records, Home(alice.home).files() as files:
        held = files.links("server")
        shown = repr((invite, key, own, *own, alice, status, records.devices.named("alice"), held))
    secrets = (invite.secret, invite.credential, key, chain.key, chain.mac_key, held.outgoing.nodes)
    for secret in (
        *secrets,
        *own.prekeys[0].keys,
        *own.signature_keys,
        own.recovery.secret,
        invite.vouching.voucher,
    ):
        raw = secret.reveal()
        for form in (repr(raw)[2:-1], raw.hex(), base64.b64encode(raw).decode()):
            assert form not in shown
    with pytest.raises(TypeError):
        pickle.dumps(key)
