"""Targets in the protocol. Most put a valid MAC, seal or signature round the input."""

import base64
import io
import ipaddress
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

from ska.device import enrolment, pinning
from ska.device.home.folder import Home
from ska.device.invites import read as read_invite
from ska.errors import Refused, SkaError
from ska.protocol import (
    envelope,
    exchange,
    identity,
    invite,
    keyid,
    labels,
    links,
    messages,
    names,
    prekeys,
)
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import DIGEST_BYTES, MAC_BYTES, digest, mac, seal, unseal
from ska.protocol.encoding import join, split
from ska.protocol.envelope import Letter
from ska.protocol.invite import Invite
from ska.protocol.messages import Header, Kind
from ska.protocol.observer import NOBODY
from ska.protocol.structures import pack
from ska.server.http import forwarding
from tests.core.support import answering, ask, opened, state_of
from tests.fuzz.calls import settle, still_works
from tests.fuzz.lab import Case, Snapshot, StoreSnapshot, away, text


def structures(lab):
    given = Invite.decode(lab.site.invite("alice").read_bytes())
    terms = given.terms
    own, _, public = identity.generate(terms.scheme, os.urandom, NOBODY)
    prekey = prekeys.verify(terms.deployment, public, b"")._replace(number=1)
    _, signed = links.create_offer(terms, own, "bob", public, prekey, links.Span(1, 2, 3))
    offer = links.unverified_offer(signed)
    _, proposal = exchange.propose(terms, given.wrap_keys, b"", given.secret, os.urandom, NOBODY)

    def exact(decode, data):
        assert decode(data).encode() == data, "a structure has two encodings"

    values = terms, terms.scheme, terms.cost, public, offer.span, offer.issuer, offer
    cases = {type(v).__name__: Case(partial(exact, v.decode), [v.encode()]) for v in values}
    decode = partial(exchange.Proposal.decode, terms=terms)
    return cases | {"Proposal": Case(partial(exact, decode), [proposal])}


def envelopes(lab):
    """What anyone on the path can send to either end, and a holder of door key or keystone."""
    site, (alice, _) = lab.site, lab.pair
    alice.session("bob")
    lab.answer = away
    with suppress(SkaError):
        alice.sync()
    home, store = Snapshot(Home(alice.home).state), StoreSnapshot(site)
    state = state_of(alice.home)
    key, message = state.chain.mac_key, state.pending.request
    door, sealed_pass = envelope.door_key(key), state.recovery.sealed_pass
    device_id, letter = messages.unverified_header(message)[1], Letter(state.contact.stamp, message)
    request, without_pass = (
        envelope.create_request(each, door, letter, os.urandom) for each in (sealed_pass, device_id)
    )
    answer = lab.serve(request)
    receipt = envelope.open_answer(door, request, answer)
    consume = partial(messages.consume_answer, key, message)
    pass_key = site.directory.key(labels.PASS_KEY)

    def serve(data):
        store.restore()
        lab.serve(data)

    def sealed_letter(data):
        serve(join(sealed_pass, seal(door, labels.LETTER, data, sealed_pass, os.urandom)))

    def holder(data):
        sealed = seal(pass_key, labels.PASS, data, b"", os.urandom)
        serve(envelope.create_request(sealed, door, letter, os.urandom))

    def mark(data):
        stamp = join(data, mac(site.directory.key(labels.STAMP_KEY), data))
        sealed_letter(pack(letter._replace(stamp=stamp)))

    def header(data):
        claimed = messages.unverified_header(data)
        body = data[len(claimed.encode()) : -MAC_BYTES]
        sealed_letter(pack(letter._replace(message=messages.create(key, claimed, body))))

    def sealed_receipt(data):
        home.restore()
        lab.answer = lambda sent: seal(
            door, labels.RECEIPT, data, digest(labels.ENVELOPE_DIGEST, sent), os.urandom
        )
        try:
            settle(lab.open(alice.home))
        finally:
            still_works(lab, alice.home)

    def refusal(data):
        with suppress(Refused):
            consume(messages.create_answer(key, message, Kind.REFUSAL, data))

    watch = letter._replace(message=envelope.WATCH)
    return {
        "request": Case(serve, [request, without_pass]),
        "letter": Case(sealed_letter, [pack(letter), pack(watch)]),
        "pass": Case(holder, [unseal(pass_key, labels.PASS, sealed_pass, b"")]),
        "stamp": Case(mark, [split(letter.stamp)[0]]),
        "header": Case(header, [message]),
        "answer": Case(partial(envelope.open_answer, door, request), [answer]),
        "receipt": Case(sealed_receipt, [pack(receipt)]),
        "reply": Case(consume, [receipt.answer]),
        "refusal": Case(refusal, [b"revoked"]),
    }


def enrolments(lab):
    site = lab.site
    site.enrol("bob")
    files = {
        "invite": site.invite("alice"),
        "replacement": site.invite("bob", replace=True),
        "token": Path(site.server.token("gw", site.file(), uses=2).file),
    }
    store = StoreSnapshot(site)

    def case(file):
        given = Invite.decode(file.read_bytes())
        key, device_id = messages.invite_mac_key(given.secret), given.terms.device_id

        def read(body):
            store.restore()
            request = messages.create(key, Header(Kind.ENROL, device_id, 0), body)
            messages.consume_answer(key, request, ask(site, device_id, key, request).answer)
            site.server.devices()

        begun, _ = enrolment._begin(given, "gw1" if given.prefix else given.terms.name, NOBODY)
        return Case(read, [messages.verify(key, begun.pending.request)])

    return {name: case(file) for name, file in files.items()}


def _answer(lab, key, kind, body, request):
    message = lab.site.service.door.open(request).letter.message
    return answering(lab.site, request, messages.create_answer(key, message, kind, body))


def grants(lab):
    path, home = lab.site.invite("alice"), lab.scratch / "alice"
    key = messages.invite_mac_key(Invite.decode(path.read_bytes()).secret)
    store, waiting = StoreSnapshot(lab.site), []

    def record(request):
        answer = lab.serve(request)
        grant = messages.consume_answer(key, *opened(lab.site, request, answer))
        waiting.extend([Snapshot(home / "state"), grant])
        return answer

    lab.answer = record
    lab.enrol(path, home)
    snapshot, grant = waiting

    def enrol(answer):
        def once(request):
            lab.answer = away
            return answer(request)

        snapshot.restore(), store.restore()
        lab.answer = once
        lab.enrol(path, home)
        still_works(lab, home)

    def read(data):
        enrol(partial(_answer, lab, key, Kind.REPLY, data))

    def span(data):
        """The grant's seal covers the span, so the server has to make this one itself."""

        def serve(request):
            with mock.patch.object(links.Span, "encode", return_value=data):
                return lab.serve(request)

        enrol(serve)

    return {"grant": Case(read, [grant]), "span": Case(span, [split(grant)[1]])}


def offers(lab):
    """What a pinned peer can sign."""
    terms = Invite.decode(lab.site.invite("alice").read_bytes()).terms
    own, private, public = identity.generate(terms.scheme, os.urandom, NOBODY)
    keys, signed_prekey = prekeys.create(terms, own, 1, os.urandom)
    prekey, span = prekeys.verify(terms.deployment, public, signed_prekey), links.Span(1, 2, 9)
    _, signed = links.create_offer(terms, own, "bob", public, prekey, span)
    bob, part, held = terms._replace(name="bob"), Secret(bytes(32)), {0: private, 1: keys}

    def offer(data):
        signed = own.sign(labels.OFFER, data)
        links.consume_offer(bob, own.fingerprint, held, "alice", public, 1, signed, part)

    def published(data):
        theirs = prekeys.verify(terms.deployment, public, own.sign(labels.PREKEY, data))
        links.create_offer(terms, own, "bob", public, theirs, span)

    return {
        "offer": Case(offer, [split(signed)[0]]),
        "prekey": Case(published, [split(signed_prekey)[0]]),
    }


def invites(lab):
    site, home = lab.site, lab.scratch / "home"
    site.enrol("bob")
    file = site.invite("alice", role="admin").read_bytes()
    token = Path(site.server.token("gw", site.file(), uses=2).file).read_bytes()
    store = StoreSnapshot(site)

    def fields(armoured):
        return base64.b64decode(b"".join(armoured.splitlines()[2:-1]) + b"==")[1:-DIGEST_BYTES]

    def enrol(name, data):
        body = bytes([invite.FORMAT]) + data
        armoured = base64.b64encode(body + digest(labels.INVITE_CHECKSUM, body)).rstrip(b"=")
        store.restore()
        shutil.rmtree(home, ignore_errors=True)
        device = lab.enrol(
            io.BytesIO(b"BEGIN SKA INVITE\n%s\nEND SKA INVITE" % armoured), home, name
        )
        device.status(), device.session("bob"), device.sync()

    def saved(data):
        read_invite(io.BytesIO(data))

    mail = b"Content-Type: text/html\nContent-Transfer-Encoding: base64\n\n"
    mail += base64.encodebytes(file.replace(b"\n", b"<br>JD&gt; "))
    parts = b"From a\nContent-Type: multipart/mixed; boundary=b\n\n--b\n%b--b--\n" % mail
    return {
        "file": Case(saved, [token, mail, parts]),
        "payload": Case(partial(enrol, None), [fields(file)]),
        "token": Case(partial(enrol, "gw1"), [fields(token)]),
    }


def typed(lab):
    """What people type or paste."""
    alice, bob = lab.pair
    key_id = alice.session("bob").id
    bob.collect("alice", alice.session("bob").id)
    snapshot = Snapshot(Home(bob.home).state)
    fingerprint = alice.status().fingerprint
    lab.answer = away

    def collect(data):
        keyid.parse(text(data))
        snapshot.restore()
        bob.collect("alice", text(data))

    def name(data):
        normal = names.normalise(text(data))
        assert names.read_name(normal.encode()) == normal

    return {
        "key id": Case(collect, [key_id.encode(), f"{{urn:uuid:{key_id}}}".encode()]),
        "fingerprint": Case(
            lambda data: pinning.read_fingerprint(text(data)), [fingerprint.encode()]
        ),
        "name": Case(name, [b" Alice.lab-1\n"]),
    }


def forwarded_addresses(_lab):
    def header(data):
        found = forwarding.read_header(data)
        if not (found and found.length):
            raise forwarding.BadHeader
        assert found.length <= len(data)
        assert not found.client or ipaddress.ip_address(found.client)
        # However the bytes are cut up, they give the same header.
        assert forwarding.read_header(data[: len(data) // 2]) in (None, found)

    def hops(data):
        client = forwarding.first_stranger(text(data).split(","), lambda ip: ip.startswith("10."))
        if not client:
            raise forwarding.BadHeader
        assert ipaddress.ip_address(client)

    binary = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c" + bytes(range(12))
    return {
        "PROXY": Case(
            header, [binary, b"PROXY TCP6 2001:db8::1 ::1 1024 443\r\nPOST"], forwarding.BadHeader
        ),
        "hops": Case(hops, [b"192.0.2.1:80, [2001:db8::1]:1, 10.0.0.1"], forwarding.BadHeader),
    }
