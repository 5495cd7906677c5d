"""Print fresh vectors for v2.json. Those of a released version are never made again.

Most use the scheme `classic`, whose keys are short: v1.json pins the algorithms of the others.
"""

import json
from os import urandom as random

from ska.agent.outputs import refresh
from ska.protocol import (
    calls,
    envelope,
    exchange,
    identity,
    keyid,
    labels,
    links,
    messages,
    operations,
    prekeys,
    rejoin,
    shares,
    sync,
    trust,
)
from ska.protocol.chain import Chain
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import combine, digest, mac, seal
from ska.protocol.encoding import join, number, split
from ska.protocol.envelope import Letter, Pass, Receipt, Stamp, Status
from ska.protocol.invite import Invite, Vouching, terms_from_token
from ska.protocol.messages import Header, Kind
from ska.protocol.observer import NOBODY
from ska.protocol.reasons import Reason
from ska.protocol.rejoin import Application, Opening, Papers, Ticket
from ska.protocol.route import Route
from ska.protocol.scheme import SCHEMES, Cost, Terms
from ska.protocol.structures import pack
from ska.protocol.tree import Link
from ska.protocol.trust import Attestation, Card, Charter, Power, Warrant
from tests.core.support import flipped
from tests.vectors import plain
from tests.vectors.refreshing import Ends

NOW = 1_800_000_000
DEPLOYMENT = bytes(range(16))
SPAN = links.Span(0x01020304, NOW, NOW + links.DEFAULT_LIFETIME)
EARLIER, NUMBER = 1000 * (NOW - 86_400), 1000 * NOW
WRAP_PRIVATE, _WRAP_PUBLIC = kem.find(kem.X25519).generate(random)
WRAP_KEY = shares.WrapKey(kem.X25519, _WRAP_PUBLIC)


def secret():
    return Secret(random(32))


def case(name, error, **members):
    return {"name": name, "error": error, **members}


class Party:
    def __init__(self, name, scheme="classic"):
        scheme = SCHEMES[scheme]
        ids = (WRAP_KEY.id,) * len(scheme.wrap_kems)
        self.terms = Terms(DEPLOYMENT, random(16), name, scheme, Cost(1, 64, 1), ids)
        self.signer, self.first_keys, self.identity = identity.generate(scheme, random, NOBODY)

    def prekey(self, at=NUMBER):
        return prekeys.create(self.terms, self.signer, at, random)

    def exchange(self, secret):
        """Return the proposal, the ephemeral keys, and a grant with its papers."""
        terms, fingerprint = self.terms, self.signer.fingerprint
        proposed, encoded = exchange.propose(terms, [WRAP_KEY], fingerprint, secret, random, NOBODY)
        proposal, combined = exchange.Proposal.decode(encoded, terms), proposed.combined
        derived = exchange.stretch(combined, terms.cost, NOBODY)
        agreed, grant = exchange.create_grant(
            terms.scheme, proposal, combined, derived, Secret(random(32)), SPAN, 0, random
        )
        papers = Papers(random(116), random(300))
        expected = {
            "chain_key": agreed.chain.key,
            "mac_key": agreed.chain.mac_key,
            "door_key": envelope.door_key(agreed.chain.mac_key),
            "recovery_secret": agreed.chain.recovery_secret,
            "papers": papers,
        }
        given = {"wrap_private_keys": {kem.X25519: WRAP_PRIVATE}}
        given |= {"ephemeral_private_keys": proposed.ephemeral}
        return encoded, exchange.with_papers(grant, papers), given, expected


def enveloped():
    pass_key, mac_key = secret(), secret()
    key = envelope.door_key(mac_key)
    holder = Pass(random(16), NUMBER, key)
    sealed, letter = holder.seal(pass_key, random), Letter(b"old stamp", b"request")
    receipt = Receipt(Status.ANSWERED, NUMBER + 123, b"new stamp", b"reply")
    request = envelope.create_request(sealed, key, letter, random)
    answer, box = envelope.create_answer(key, request, receipt, random), split(request)[1]

    def answering(*fields):
        bound = digest(labels.ENVELOPE_DIGEST, request)
        return seal(key, labels.RECEIPT, join(*fields), bound, random)

    return {
        "pass_key": pass_key,
        "mac_key": mac_key,
        "request": request,
        "answer": answer,
        "expected": {"pass": holder, "letter": letter, "receipt": receipt},
        "negative": [
            case("request: the pass altered", "authentication", request=flipped(request, 50)),
            case("request: the letter altered", "authentication", request=flipped(request, -20)),
            case("request: a third field", "authentication", request=request + join(b"")),
            case("request: cut short", "authentication", request=request[:-1]),
            case("request: another server's pass", "authentication", pass_key=secret()),
            case(
                "request: another pass with the same door key",
                "authentication",
                request=join(holder.seal(pass_key, random), box),
            ),
            case(
                "request: the pass without its door key",
                "authentication",
                request=envelope.create_request(sealed, secret(), letter, random),
            ),
            case("answer: altered", "authentication", answer=flipped(answer, 40)),
            case("answer: the letter reflected", "authentication", answer=box),
            case(
                "answer: to an earlier sending of the same message",
                "authentication",
                request=envelope.create_request(sealed, key, letter, random),
            ),
            case(
                "answer: an unknown status",
                "malformed",
                answer=answering(b"maybe", number(NUMBER), b"", b""),
            ),
            case("answer: no time", "malformed", answer=answering(b"answered", b"", b"", b"")),
        ],
    }


def stamp():
    key, made = secret(), Stamp(random(16), NOW, random(16))
    encoded = made.encode(key)
    later = join(pack(made._replace(epoch=NOW + 1)), split(encoded)[1])
    return {
        "stamp_key": key,
        "stamp": encoded,
        "expected": made,
        "negative": [
            case("the decision altered", "ignored", stamp=flipped(encoded, 10)),
            case("a later epoch", "ignored", stamp=later),
            case("another server's", "ignored", stamp_key=secret()),
            case("cut short", "ignored", stamp=encoded[:-1]),
        ],
    }


def invite():
    """A token, as it has every field."""
    terms, urls = Party("gw").terms, ("https://ska.example",)
    charter = Charter.found(DEPLOYMENT, b"public key")
    vouching = Vouching(charter, (b"signed warrant",), secret(), Secret(b""), b"")
    made = Invite(terms, (WRAP_KEY,), urls, b"ca", Secret(b"client"), NOW, secret(), random(116))
    made = made._replace(vouching=vouching, prefix="gw", proxy_ca=b"system")
    file, other = (each.encode().decode() for each in (made, made._replace(replaces=True)))
    fingerprint = random(32)
    return {
        "file": file,
        "device_name": "gw17",
        "device_fingerprint": fingerprint,
        "expected": {"terms": terms.encode(), "wrap_public_keys": [WRAP_KEY.public]}
        | {name: getattr(made, name) for name in Invite._fields[2:]}
        | {"device_terms": terms_from_token(terms, "gw17", fingerprint).encode()},
        "negative": [
            case("its last fields cut off", "input", file=file[:-200]),
            case("two that differ in the last field", "input", file=file + other),
            case(
                "a path for a prefix", "input", file=made._replace(prefix="../").encode().decode()
            ),
        ],
    }


def charters():
    first, second = trust.Key(secret()), trust.Key(secret())
    one = Charter.found(DEPLOYMENT, first.public)
    two = one.successor([second.public])
    signed = first.sign(labels.CHARTER, pack(one))

    def then(charter, key=first):
        return [key.sign(labels.CHARTER, pack(charter))]

    return {
        "deployment": DEPLOYMENT,
        "seed": second.seed,
        "first": signed,
        "later": then(two),
        "expected": {"charter": two, "public_key": second.public},
        "negative": [
            case("another deployment", "malformed", deployment=bytes(16)),
            case("the first signed by another", "authentication", first=then(one, second)[0]),
            case("signed by its own key", "authentication", later=then(two, second)),
            case("a number left out", "malformed", later=then(two._replace(number=3))),
            case("another origin", "malformed", later=then(two._replace(origin=bytes(32)))),
            case("no keys", "malformed", later=then(two._replace(keys=()))),
        ],
    }


def cards():
    root, admin, voucher = (trust.Key(secret()) for _ in range(3))
    fingerprint, old = random(32), (random(32),)
    attestation = voucher.sign(
        labels.ATTESTATION, pack(Attestation(DEPLOYMENT, "gw17", fingerprint))
    )
    above = Warrant(DEPLOYMENT, Power.ADMIN, "gw", admin.public).signed_by(root)

    def warrant(key, power=Power.VOUCHER, name="gw17", replaces=(), subject=voucher.public):
        return Warrant(DEPLOYMENT, power, name, subject, replaces).signed_by(key)

    def section(warrants, replaces, *negative, attestation=attestation):
        return {
            "charter": Charter.found(DEPLOYMENT, root.public),
            "device_name": "gw17",
            "fingerprint": fingerprint,
            **Card(warrants, attestation)._asdict(),
            "expected": {"replaces": replaces},
            "negative": negative,
        }

    return [
        section(
            [warrant(root, replaces=old)],
            old,
            case("another fingerprint", "malformed", fingerprint=bytes(32)),
            case("another name", "malformed", device_name="gw18"),
            case("the attestation altered", "authentication", attestation=flipped(attestation, -1)),
            case("signed by its own voucher", "authentication", warrants=[warrant(voucher)]),
            case("an admin's warrant alone", "malformed", warrants=[warrant(root, Power.ADMIN)]),
            case("no warrant", "malformed", warrants=[]),
        ),
        section(
            [above, warrant(admin)],
            (),
            case("an admin replaces", "malformed", warrants=[above, warrant(admin, replaces=old)]),
            case(
                "a token wider than its admin",
                "malformed",
                warrants=[above, warrant(admin, Power.TOKEN, "g")],
            ),
            case(
                "a voucher as an admin",
                "malformed",
                warrants=[warrant(root, subject=admin.public), warrant(admin)],
            ),
        ),
        section(
            [warrant(root, Power.TOKEN, "gw", old)],
            (),
            case("another prefix", "malformed", warrants=[warrant(root, Power.TOKEN, "hub")]),
        ),
        section(
            [warrant(root, Power.DEVICE, subject=fingerprint)],
            (),
            case("another fingerprint", "malformed", fingerprint=bytes(32)),
            attestation=b"",
        ),
    ]


def prekey():
    bob = Party("bob", "hybrid")
    signed = bob.prekey()[1]
    made, (body, signatures) = prekeys.unverified(signed), split(signed)
    first, second = split(signatures)

    def changed(**fields):
        return bob.signer.sign(labels.PREKEY, pack(made._replace(**fields)))

    return {
        "deployment": DEPLOYMENT,
        "identity": bob.identity.encode(),
        "signed_prekey": signed,
        "latest_number": EARLIER,
        "now": NOW - 300,
        "expected": made,
        "negative": [
            case(
                "ML-DSA altered",
                "authentication",
                signed_prekey=join(body, join(flipped(first, 0), second)),
            ),
            case(
                "Ed25519 altered",
                "authentication",
                signed_prekey=join(body, join(first, flipped(second, 0))),
            ),
            case("ML-DSA left out", "malformed", signed_prekey=join(body, join(second))),
            case(
                "signed as an offer",
                "authentication",
                signed_prekey=bob.signer.sign(labels.OFFER, body),
            ),
            case("another deployment", "malformed", deployment=bytes(16)),
            case("another fingerprint", "malformed", signed_prekey=changed(fingerprint=bytes(32))),
            case("ML-KEM left out", "malformed", signed_prekey=changed(keys=made.keys[1:])),
            case("a number used again", "prekey", latest_number=NUMBER),
            case("a number too far ahead", "prekey", now=NOW - 301),
        ],
    }


def link():
    alice, bob, part = Party("alice"), Party("bob"), secret()
    privates, signed_prekey = bob.prekey()
    theirs = prekeys.unverified(signed_prekey)

    def offer_for(span):
        return links.create_offer(alice.terms, alice.signer, "bob", bob.identity, theirs, span)

    secrets, signed = offer_for(SPAN)
    body, signatures = split(signed)
    first = {"0": bob.first_keys}
    return {
        "terms": bob.terms.encode(),
        "fingerprint": bob.signer.fingerprint,
        "prekeys": first | {str(NUMBER): privates},
        "issuer": "alice",
        "pinned_identity": alice.identity.encode(),
        "link_id": SPAN.id,
        "signed_offer": signed,
        "part": part,
        "now": NOW,
        "link_lifetime": 2 * links.MAX_LIFETIME,
        "expected": {
            "link_key": links.peer_link(links.Offer.decode(body), secrets, part).nodes.reveal()[4:]
        },
        "negative": [
            case("the prekey erased", "prekey", prekeys=first),
            case(
                "the prekey's number removed",
                "authentication",
                signed_offer=join(join(*split(body)[:5]), signatures),
            ),
            case(
                "prekey 0 spelt out",
                "malformed",
                signed_offer=alice.signer.sign(labels.OFFER, join(*split(body)[:5], number(0))),
            ),
            case(
                "over 14 days",
                "lifetime",
                signed_offer=offer_for(SPAN._replace(expires=NOW + links.MAX_LIFETIME + 1))[1],
            ),
        ],
    }


def rekey():
    bob, chain = Party("bob"), Chain(5, secret(), secret())
    proposal, grant, given, expected = bob.exchange(chain.rekey_secret)
    call = operations.Rekey(proposal, bob.prekey()[1], True)

    def exchanging(call=call, grant=grant):
        request = calls.create_request(chain, bob.terms.device_id, call, random)
        reply = calls.Reply(None, links.DEFAULT_LIFETIME, grant)
        return {"request": request, "reply": calls.create_reply(chain, request, reply, random)}

    header = Header(Kind.CALL, bob.terms.device_id, chain.counter)
    hidden = seal(chain.key, labels.REQUEST, operations.encode(call), header.encode(), random)
    return {
        "terms": bob.terms.encode(),
        "identity": bob.identity.encode(),
        "chain_key": chain.key,
        "mac_key": chain.mac_key,
        **given,
        **exchanging(),
        "expected": expected | {"prekey_number": NUMBER, "renews_links": True},
        "negative": [
            case(
                "request: of the kind call",
                "malformed",
                request=messages.create(chain.mac_key, header, hidden),
            ),
            case(
                "request: another device's prekey",
                "authentication",
                **exchanging(call._replace(prekey=Party("bob").prekey()[1])),
            ),
            case(
                "reply: a grant for another proposal",
                "authentication",
                **exchanging(grant=bob.exchange(chain.rekey_secret)[1]),
            ),
            case("reply: a fifth field", "malformed", **exchanging(grant=grant + join(b""))),
        ],
    }


def rejoining():
    bob, thief, ticket_key, recovery = Party("bob"), Party("bob"), secret(), secret()
    kept = bob.terms.encode(), bob.signer.fingerprint, "default vpn", EARLIER, 0
    record = Ticket(*kept, recovery, "device", "", 86_400, b"")
    ticket, key = record.seal(ticket_key, random), rejoin.mac_key(recovery)
    proposal, grant, given, expected = bob.exchange(recovery)
    card = Card((b"signed warrant",), b"signed attestation")
    application = pack(Application(bob.prekey()[1], True, proposal, card, b""))
    opening = Opening(join(WRAP_KEY.public), 0)
    first = rejoin.create_request(recovery, bob.terms.device_id, rejoin.Request(ticket, b"", b""))

    def applying(signer=bob.signer, label=labels.APPLICATION, recovery=recovery):
        body = rejoin.Request(ticket, bob.identity.encode(), signer.sign(label, application))
        return rejoin.create_request(recovery, bob.terms.device_id, body)

    request = applying()
    return {
        "ticket_key": ticket_key,
        **given,
        "first_request": first,
        "first_reply": messages.create_answer(key, first, Kind.REPLY, pack(opening)),
        "request": request,
        "reply": messages.create_answer(key, request, Kind.REPLY, grant),
        "expected": expected
        | {"ticket": record, "opening": opening, "prekey_number": NUMBER, "keeps_links": True}
        | {"code": rejoin.code(messages.request_digest(request))},
        "negative": [
            case("another server's ticket", "authentication", ticket_key=secret()),
            case("no recovery secret", "authentication", request=applying(recovery=secret())),
            case("no signing key", "authentication", request=applying(thief.signer)),
            case("signed as a prekey", "authentication", request=applying(label=labels.PREKEY)),
            case(
                "not yet confirmed",
                "waiting",
                reply=messages.create_refusal(key, request, Reason.WAITING),
            ),
        ],
    }


def operation(call, result, *negative):
    return {
        "call": operations.encode(call),
        "result": pack(result),
        "expected": {"operation": operations.name(call), "arguments": call, "result": result},
        "negative": [
            case(name, "malformed", call=join(operations.name(call).encode(), join(*fields)))
            for name, fields in negative
        ],
    }


def each_operation():
    """Long byte strings are stand-ins."""
    pin, link_id = random(32), SPAN.id
    output = sync.Output("wireguard", "wg0", "fresh", "")
    stated = sync.Stated(link_id, SPAN.expires, True), sync.Stated(7, SPAN.expires + 9, False)
    statements = (
        sync.Statement("bob", pin, stated, (), (output,)),
        sync.Statement("carol", pin, (), stated[:1], None),
    )
    findings = (
        sync.Finding("bob", None, NUMBER, (link_id,), (7,), (8, 9), links.DEFAULT_LIFETIME),
        sync.Finding("carol", Reason.PEER_REVOKED),
    )
    card = Card((b"signed warrant",), b"signed attestation")
    route = Route(("https://ska.example",), b"ca", b"system", Secret(b"client"))
    asked = sync.Sync("0.2.0", NOW, statements, b"", route.digest)

    def stating(at, field):
        altered, fields = split(pack(statements[0])), split(pack(asked))
        altered[at] = field
        fields[2] = join(join(*altered))
        return fields

    return [
        operation(
            operations.Lookup("bob", b"", 0, 1),
            operations.Found(b"identity", b"prekey", links.DEFAULT_LIFETIME, card, (b"charter",)),
            ("a name in capitals", (b"Bob", pin, number(0), number(0))),
            ("a number with its top bit set", (b"bob", pin, b"\x80" + bytes(7), number(0))),
            ("the name alone", (b"bob",)),
        ),
        operation(
            operations.Deposit(b"signed offer", link_id),
            random(32),
            ("two links replaced", (b"signed offer", join(number(1), number(2)))),
        ),
        operation(
            operations.Fetch("alice", link_id, pin),
            operations.Fetched(b"", b"signed offer", random(32)),
            ("a link id of 4 bytes", (b"alice", link_id.to_bytes(4), b"")),
        ),
        operation(
            operations.AskPapers(),
            operations.Issued(Papers(b"pass", b"ticket"), b"identity"),
            ("an argument", (b"",)),
        ),
        operation(
            operations.AskCards(("alice", "bob"), 0),
            operations.Cards((card, None), (b"charter",)),
            ("an empty name", (join(b""), number(0))),
        ),
        operation(
            asked,
            sync.Synced(findings, ("dave",), b"", EARLIER, route, 1),
            ("a flag of 2", stating(2, join(join(number(1), number(NOW), b"\2")))),
            ("a line break in a text", stating(4, join(join(join(b"a\n", b"", b"", b""))))),
            ("a path for a name", stating(0, b"../bob")),
        ),
    ]


def refreshing(output):
    """One round between two ends that are closed."""
    pairs = sorted((kem.find(kem.X25519).generate(random) for _ in range(2)), key=lambda p: p[1])
    link = Link.plant(*SPAN, secret())
    link, [key] = link.issue("", 1, refresh.SESSION_KEY_BYTES, random)
    _, [consumers] = link.issue("", 1, 32, random)
    given = {
        role: {"name": name, "private_key": private, "nonces": [random(16) for _ in range(3)]}
        for role, name, (private, _) in zip(Ends.ROLES, ("bob", "alice"), pairs, strict=True)
    }
    given |= {"output": output, "key_id": key.id, "session_key": key.reveal()}
    ends = Ends(plain(given))
    sent = ends.run({})
    context = join(b"bob", pairs[0][1], b"alice", pairs[1][1], *output.encode().splitlines())
    shared = kem.find(kem.X25519).load(pairs[0][0])(pairs[1][1])
    gate = combine(b"ska/v1 wireguard gate", context, shared)

    def forged(title, error, datagram, at, field):
        """As one who has broken X25519 could make it."""
        body = sent[datagram][:at] + field + sent[datagram][at + len(field) : -32]
        return case(f"{datagram}: {title}", error, **{datagram: body + mac(gate, body)})

    nonce, echo, key_id, proof = 17, 33, 50, 66
    announcement = sent["announcement"]
    negative = [
        case("greeting: cut short", "authentication", greeting=sent["greeting"][:-1]),
        case("challenge: the greeting reflected", "authentication", challenge=sent["greeting"]),
        case("announcement: altered", "authentication", announcement=flipped(announcement, key_id)),
        case("receipt: the MAC altered", "authentication", receipt=flipped(sent["receipt"], -1)),
        case("another output", "authentication", output="file web"),
        case("another name", "authentication", collector=given["collector"] | {"name": "carol"}),
        forged("another version", "authentication", "greeting", 0, b"\2"),
        forged("a byte too long", "authentication", "greeting", proof, bytes(33)),
        forged("the issuer's route", "authentication", "challenge", 0, announcement[:nonce]),
        forged("an old echo", "no I3", "challenge", echo, random(16)),
        forged("an old challenge", "no C2", "announcement", echo, random(16)),
        forged("a consumer's key", "no C2", "announcement", key_id, keyid.read_hex(consumers.id)),
        forged(
            "the receipt for a pledge", "no C3", "announcement", proof, sent["receipt"][proof:-32]
        ),
        forged("the pledge for a receipt", "no I1", "receipt", proof, announcement[proof:-32]),
        case("another session key", "no C3", session_key=random(refresh.SESSION_KEY_BYTES)),
    ]
    expected = {"sent": sent, "psk": ends.psks}
    return given | sent | {"expected": expected, "negative": negative}


if __name__ == "__main__":
    vectors = {
        "version": envelope.VERSION,
        "envelope": enveloped(),
        "stamp": stamp(),
        "invite": invite(),
        "charters": charters(),
        "cards": cards(),
        "prekey": prekey(),
        "link": link(),
        "rekey": rekey(),
        "rejoin": rejoining(),
        "operations": each_operation(),
        "refresh": [refreshing(""), refreshing("file db")],
    }
    print(json.dumps(plain(vectors), indent=1))
