"""Targets in the protocol. Most put a valid MAC, seal or signature round the input."""

import base64
import io
import os
import time
from contextlib import suppress
from functools import partial
from unittest import mock

from ska.device import enrolment, refusals, status
from ska.device.home import state
from ska.device.home.folder import Home
from ska.device.invites import read as read_invite
from ska.errors import Refused, SkaError
from ska.protocol import (
    calls,
    exchange,
    identity,
    keyid,
    labels,
    links,
    messages,
    names,
    operations,
)
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.signatures import SIGNATURES
from ska.protocol.crypto.symmetric import DIGEST_BYTES, MAC_BYTES, digest, seal, unseal
from ska.protocol.encoding import join, number, split
from ska.protocol.invite import Invite
from ska.protocol.messages import Header, Kind
from ska.protocol.observer import NOBODY
from ska.server.store.tables import Rows
from tests.fuzz.lab import Case, Snapshot, away, text


def structures(lab):
    given = Invite.decode(lab.site.invite("alice").read_bytes())
    terms = given.terms
    own, public = identity.generate(terms.scheme, os.urandom, NOBODY)
    _, signed = links.create_offer(terms, own, "bob", public, links.Span(1, 2, 3))
    offer = links.unverified_offer(signed)
    _, proposal = exchange.propose(terms, given.wrap_keys, b"", given.secret, os.urandom, NOBODY)

    def exact(decode, data):
        assert decode(data).encode() == data, "a structure has two encodings"

    values = terms, terms.scheme, terms.cost, public, offer.span, offer.issuer, offer
    cases = {type(v).__name__: Case(partial(exact, v.decode), [v.encode()]) for v in values}
    decode = partial(exchange.Proposal.decode, terms=terms)
    return cases | {"Proposal": Case(partial(exact, decode), [proposal])}


def envelopes(lab):
    """What anyone on the path can send to either end."""
    alice, _ = lab.pair
    exchanges = []

    def record(request):
        exchanges.append((request, lab.serve(request)))
        return exchanges[-1][1]

    lab.answer = record
    alice.session("bob")
    request, answer = exchanges[-1]
    key = state.load(Home(alice.home))[1].mac_key
    consume = partial(messages.consume_answer, key, request)

    def header(data):
        claimed = messages.unverified_header(data)
        body = data[len(claimed.encode()) : -MAC_BYTES]
        lab.serve(messages.create(key, claimed, body))

    def refusal(data):
        with suppress(Refused):
            consume(messages.create_answer(key, request, Kind.REFUSAL, data))

    return {
        "request": Case(lab.serve, [request]),
        "header": Case(header, [request]),
        "answer": Case(consume, [answer]),
        "refusal": Case(refusal, [b"revoked"]),
    }


def _never_spend(lab):
    """The server writes nothing, so one invite serves for every input."""
    lab.patch(Rows, "replace", lambda *_: None)
    lab.patch(Rows, "add", lambda *_: 1)


def enrolments(lab):
    given = Invite.decode(lab.site.invite("alice").read_bytes())
    key = messages.invite_mac_key(given.secret)
    _never_spend(lab)

    def read(body):
        request = messages.create(key, Header(Kind.ENROL, given.terms.device_id, 0), body)
        messages.consume_answer(key, request, lab.serve(request))

    request = enrolment._begin(given, NOBODY).pending.request
    return {"body": Case(read, [messages.verify(key, request)])}


def grants(lab):
    invite, home = lab.site.invite("alice"), lab.scratch / "alice"
    key = messages.invite_mac_key(Invite.decode(invite.read_bytes()).secret)
    _never_spend(lab)
    waiting = []

    def record(request):
        answer = lab.serve(request)
        waiting.extend([Snapshot(home / "state"), messages.consume_answer(key, request, answer)])
        return answer

    lab.answer = record
    lab.enrol(invite, home)
    snapshot, grant = waiting

    def enrol(answer):
        def once(request):
            lab.answer = away
            return answer(request)

        snapshot.restore()
        lab.answer = once
        device = lab.enrol(invite, home)
        device.status()
        device.session()

    def read(data):
        enrol(lambda request: messages.create_answer(key, request, Kind.REPLY, data))

    def span(data):
        """The grant's seal covers the span, so the server has to make this one itself."""

        def serve(request):
            with mock.patch.object(links.Span, "encode", return_value=data):
                return lab.serve(request)

        enrol(serve)

    return {"grant": Case(read, [grant]), "span": Case(span, [split(grant)[1]])}


def conversation(lab):
    """Make each kind of call. Return its request, the reply, and the home that awaits it."""
    alice, bob = lab.pair
    key_id = bob.session("alice").id
    home, found = Home(alice.home), {}

    def record(request):
        own, chain = state.load(home)
        answer = lab.serve(request)
        header, body = messages.unverified_header(request), messages.verify(chain.mac_key, request)
        sealed = messages.consume_answer(chain.mac_key, request, answer)
        found[own.pending.operation] = (
            calls.open_request(chain, header, body),
            unseal(chain.key, labels.REPLY, sealed, messages.request_digest(request)),
            Snapshot(home.state),
        )
        return answer

    lab.answer = record
    alice.session("bob")
    alice.collect("bob", key_id)
    with alice._caller().turn(0):
        alice._caller().open_link(names.SERVER)
    alice.rekey()
    lab.answer = lab.serve
    assert found.keys() == set(operations.NAMES.values())
    return found, key_id


def requests(lab):
    found, _ = conversation(lab)
    alice, bob = lab.pair
    # The conversation used up its offers, so the seeds for those two calls are made anew.
    bob.rekey()
    link = keyid.parse(bob.session("alice").id).link.to_bytes(links.LINK_ID_BYTES)
    own, _ = state.load(Home(alice.home))
    theirs = identity.Identity.decode(split(found["lookup"][1])[2])
    span = links.Span.starting(time.time(), own.link_lifetime, os.urandom)
    fresh = {
        "fetch": join(b"bob", link, theirs.fingerprint, number(span.created)),
        "offer": links.create_offer(own.terms, own.identity, "bob", theirs, span)[1],
    }

    def read(kind, plaintext):
        with lab.site.directory.store.reading() as records:
            record = records.devices.named("alice")
            keys = records.devices.keys(record)
        chain = calls.Chain(record.counter, keys.secret, keys.mac_key)
        header = Header(kind, record.id, record.counter)
        sealed = seal(chain.key, labels.REQUEST, plaintext, header.encode(), os.urandom)
        request = messages.create(chain.mac_key, header, sealed)
        try:
            reply = calls.consume_reply(chain, request, lab.serve(request))
        except SkaError as error:
            raise AssertionError("an authentic call got no reply") from error
        if reply.reason:
            raise Refused(reply.reason)

    return {
        name: Case(
            partial(read, Kind.REKEY if name == "rekey" else Kind.CALL),
            [join(name.encode(), fresh[name]) if name in fresh else plaintext],
        )
        for name, (plaintext, _, _) in found.items()
    }


def replies(lab):
    found, key_id = conversation(lab)
    home = Home(lab.pair[0].home)

    def sealed(plaintext, request):
        lab.answer = away
        chain = state.load(home)[1]
        body = seal(
            chain.key, labels.REPLY, plaintext, messages.request_digest(request), os.urandom
        )
        return messages.create_answer(chain.mac_key, request, Kind.REPLY, body)

    def read(name, snapshot, plaintext):
        snapshot.restore()
        own, _ = state.load(home)
        device = lab.open(home.path)
        caller = device._caller()
        lab.answer = partial(sealed, plaintext)
        if isinstance(outcome := caller._settle(own.pending), SkaError):
            raise outcome
        device.status()
        device.peers()
        if name == "fetch":
            device.collect("bob", key_id)
        elif name in ("lookup", "wrap keys"):
            # These two results are read by what asked for them, which then makes its next call.
            lab.answer = partial(sealed, plaintext)
            with suppress(refusals.NeverSent):
                device.session("bob") if name == "lookup" else device.rekey()
        else:
            device.session("bob" if name == "offer" else None)

    return {
        name: Case(partial(read, name, snapshot), [reply])
        for name, (_, reply, snapshot) in found.items()
    }


def offers(lab):
    """What a pinned peer can sign."""
    terms, now = Invite.decode(lab.site.invite("alice").read_bytes()).terms, time.time()
    own, public = identity.generate(terms.scheme, os.urandom, NOBODY)
    _, signed = links.create_offer(terms, own, "bob", public, links.Span(1, int(now), int(now) + 9))
    signers = list(zip(terms.scheme.signatures, own.signature_keys, strict=True))
    bob, part = terms._replace(name="bob"), Secret(bytes(32))

    def read(offer):
        signatures = (
            SIGNATURES[name].sign(key, join(labels.OFFER, offer)) for name, key in signers
        )
        links.consume_offer(
            bob, own, "alice", public, 1, join(offer, join(*signatures)), part, now, 9
        )

    return {"signed": Case(read, [split(signed)[0]])}


def invites(lab):
    file = lab.site.invite("alice").read_bytes()
    payload = base64.b64decode(b"".join(file.splitlines()[2:-1]) + b"==")[:-DIGEST_BYTES]
    key = messages.invite_mac_key(Invite.decode(file).secret)
    # A refusal shows that the request was sent, and spares the costly steps after it.
    lab.answer = lambda request: messages.create_refusal(key, request, "suspended")

    def enrol(fields):
        body = payload[:1] + fields
        armoured = base64.b64encode(body + digest(labels.INVITE_CHECKSUM, body)).rstrip(b"=")
        path = lab.write("invite", b"BEGIN SKA INVITE\n%s\nEND SKA INVITE" % armoured)
        try:
            lab.enrol(path, lab.scratch / "home")
        except Refused as refusal:
            if refusal.reason != "suspended":
                raise
        finally:
            for left in lab.scratch.glob("home/state/*"):
                left.unlink()

    def saved(data):
        read_invite(io.BytesIO(data))

    mail = b"Content-Type: text/html\nContent-Transfer-Encoding: base64\n\n"
    mail += base64.encodebytes(file.replace(b"\n", b"<br>JD&gt; "))
    parts = b"From a\nContent-Type: multipart/mixed; boundary=b\n\n--b\n%b--b--\n" % mail
    return {"file": Case(saved, [file, mail, parts]), "payload": Case(enrol, [payload[1:]])}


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
            lambda data: status.read_fingerprint(text(data)), [fingerprint.encode()]
        ),
        "name": Case(name, [b" Alice.lab-1\n"]),
    }
