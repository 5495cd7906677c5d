"""Print fresh test vectors. Those of a released version are never made again."""

import json
import os

from ska.protocol import calls, exchange, identity, keyid, links, messages, operations, shares
from ska.protocol.crypto import kem, symmetric
from ska.protocol.crypto.secret import Secret
from ska.protocol.encoding import join, split
from ska.protocol.invite import Invite
from ska.protocol.messages import Header, Kind
from ska.protocol.observer import NOBODY
from ska.protocol.scheme import SCHEMES, Cost, Terms
from ska.protocol.tree import Link
from tests.core.support import Material, flipped

NOW = 1_800_000_000
DEPLOYMENT = bytes(range(16))
SPAN = links.Span(0x01020304, NOW, NOW + 3600)
random = os.urandom


def secret():
    return Secret(random(32))


def case(name, error, **members):
    return {"name": name, "error": error, **members}


def terms_of(name, scheme, key_ids=None):
    ids = key_ids or tuple(random(32) for _ in scheme.wrap_kems)
    return Terms(DEPLOYMENT, random(16), name, scheme, Cost(1, 64, 1), ids)


def functions():
    key, label, inputs = secret(), b"label", [b"one", b"", b"three"]
    return {
        "key": key,
        "label": label,
        "inputs": inputs,
        "list": join(*inputs),
        "digest": symmetric.digest(label, *inputs),
        "combine_with_inputs_0_as_context_and_key": symmetric.combine(label, inputs[0], key),
        "derive": symmetric.derive(key, label, *inputs),
        "mac": symmetric.mac(key, *inputs),
        "seal_of_inputs_0_with_inputs_2_as_ad": symmetric.seal(key, label, *inputs[::2], random),
    }


def enrolment(scheme):
    pairs = {name: kem.find(name).generate(random) for name in scheme.wrap_kems}
    wrap_keys = [shares.WrapKey(name, pair[1]) for name, pair in pairs.items()]
    terms = terms_of("alice", scheme, tuple(key.id for key in wrap_keys))
    authority, root, seen = secret(), secret(), Material()
    mac_key, header = messages.invite_mac_key(authority), Header(Kind.ENROL, terms.device_id, 0)
    own, public = identity.generate(scheme, random, NOBODY)
    proposed, encoded = exchange.propose(terms, wrap_keys, own.fingerprint, authority, random, seen)
    proposal = exchange.Proposal.decode(encoded, terms)
    derived = exchange.stretch(proposed.combined, terms.cost, NOBODY)
    agreed, grant = exchange.create_grant(
        scheme, proposal, proposed.combined, derived, root, SPAN, 0, random
    )

    def request_of(proposal):
        return messages.create(mac_key, header, join(public.encode(), proposal.encode()))

    def reply_of(grant, request=None):
        return messages.create_answer(mac_key, request or request_of(proposal), Kind.REPLY, grant)

    def with_shares(*wrapped):
        return request_of(proposal._replace(wrapped=wrapped))

    request, boxes = request_of(proposal), proposal.wrapped
    ciphertexts, span, sealed = split(grant)
    longer, cheaper = SPAN._replace(expires=NOW + 7200).encode(), terms._replace(cost=Cost(1, 8, 1))
    negative = [
        case("request: last byte of the MAC", "authentication", request=flipped(request, -1)),
        case("request: another version", "authentication", request=flipped(request, 3)),
        case("request: another invite", "authentication", invite_secret=secret()),
        case(
            "request: a lower cost",
            "terms",
            request=request_of(proposal._replace(terms_digest=cheaper.digest())),
        ),
        case("request: a share missing", "malformed", request=with_shares(*boxes[1:])),
        case(
            "request: a share altered",
            "malformed",
            request=with_shares(flipped(boxes[0], 5), *boxes[1:]),
        ),
        case(
            "request: two shares swapped", "malformed", request=with_shares(*boxes[2::-1], boxes[3])
        ),
        case(
            "reply: to another request",
            "authentication",
            reply=reply_of(grant, flipped(request, -1)),
        ),
        case("reply: the request reflected", "authentication", reply=request),
        case(
            "reply: a longer span",
            "authentication",
            reply=reply_of(join(ciphertexts, longer, sealed)),
        ),
        case(
            "reply: a ciphertext altered",
            "authentication",
            reply=reply_of(join(flipped(ciphertexts, 9), span, sealed)),
        ),
        case("reply: a refusal", "spent", reply=messages.create_refusal(mac_key, request, "spent")),
    ]
    return {
        "scheme": scheme.name,
        "terms": terms.encode(),
        "wrap_private_keys": {name: pair[0] for name, pair in pairs.items()},
        "ephemeral_private_keys": proposed.ephemeral,
        "invite_secret": authority,
        "request": request,
        "reply": reply_of(grant),
        "expected": {
            "fingerprint": own.fingerprint,
            "shares": seen.seen["share"],
            "proposed": proposed.combined.digest,
            "combined": proposed.combined.secret,
            "derived": derived,
            "root": root,
            "chain_key": agreed.chain.key,
            "mac_key": agreed.chain.mac_key,
            "link_key": agreed.link.nodes.reveal()[4:],
        },
        "negative": negative if scheme.name == "hybrid" else [],
    }


def invite():
    key = shares.WrapKey(kem.X25519, kem.find(kem.X25519).generate(random)[1])
    terms = terms_of("alice", SCHEMES["classic"], (key.id,))
    made = Invite(terms, (key,), ("https://ska.example",), b"ca", Secret(b"client"), NOW, secret())
    file, other_key = made.encode().decode(), (key._replace(public=random(32)),)
    return {
        "file": file,
        "expected": {"terms": terms.encode(), "wrap_public_keys": [key.public]}
        | {name: getattr(made, name) for name in Invite._fields[2:]},
        "negative": [
            case("cut short", "input", file=file[:300]),
            case("two invites", "input", file=file + made._replace(expires=1).encode().decode()),
            case("another key", "input", file=made._replace(wrap_keys=other_key).encode().decode()),
        ],
    }


def call():
    first, device_id = calls.Chain(5, secret(), secret()), random(16)
    renew, reply = operations.Renew(), calls.Reply(None, 3600, SPAN.encode())

    def request_at(counter, chain=first):
        return calls.create_request(chain._replace(counter=counter), device_id, renew, random)

    # Two calls ahead of the server, which has to catch up.
    chain = first.step(2)
    request = request_at(7, chain)
    as_rekey = messages.create(first.mac_key, Header(Kind.REKEY, device_id, 7), request[29:-32])
    answer = calls.create_reply(chain, request, reply, random)
    return {
        "server_counter": first.counter,
        "server_chain_key": first.key,
        "mac_key": first.mac_key,
        "request": request,
        "reply": answer,
        "expected": {
            "operation": operations.name(renew),
            "arguments": renew.encode(),
            "status": reply.status,
            "link_lifetime": reply.link_lifetime,
            "result": reply.result,
            "link_key": links.server_link(chain.key, SPAN).nodes.reveal()[4:],
            "next_chain_key": chain.step().key,
            "rekey_authority": chain.rekey_authority,
        },
        "negative": [
            case("request: the counter altered", "authentication", request=flipped(request, 28)),
            case("request: cut short", "authentication", request=request[:60]),
            case("request: under an old chain key", "authentication", request=request_at(7)),
            case("request: the header's kind changed", "authentication", request=as_rekey),
            case("request: at the last counter", "cloned", request=request_at(4)),
            case("request: at an older counter", "stale", request=request_at(3)),
            case("request: too far ahead", "ahead", request=request_at(100_006)),
            case("reply: the body altered", "authentication", reply=flipped(answer, 70)),
            case("reply: to another request", "authentication", request=request_at(7, chain)),
            case(
                "reply: under an old chain key",
                "authentication",
                reply=calls.create_reply(first, request, reply, random),
            ),
        ],
    }


def link():
    scheme = SCHEMES["hybrid"]
    (alice, alice_public), (bob, bob_public) = (
        identity.generate(scheme, random, NOBODY) for _ in range(2)
    )
    terms, part = terms_of("bob", scheme), secret()
    secrets, signed = links.create_offer(terms_of("alice", scheme), alice, "bob", bob_public, SPAN)
    offer, joined = split(signed)
    first, second = split(joined)
    key = links.peer_link(links.Offer.decode(offer), secrets, part).nodes.reveal()[4:]
    classic = identity.generate(SCHEMES["classic"], random, NOBODY)[1]
    return {
        "terms": terms.encode(),
        "fingerprint": bob.fingerprint,
        "kem_private_keys": bob.kem_keys,
        "issuer": "alice",
        "pinned_identity": alice_public.encode(),
        "link_id": SPAN.id,
        "signed_offer": signed,
        "part": part,
        "now": NOW - 300,
        "link_lifetime": 3600,
        "expected": {"link_key": key},
        "negative": [
            case(
                "ML-DSA altered",
                "authentication",
                signed_offer=join(offer, join(flipped(first, 0), second)),
            ),
            case(
                "Ed25519 altered",
                "authentication",
                signed_offer=join(offer, join(first, flipped(second, 0))),
            ),
            case("ML-DSA left out", "malformed", signed_offer=join(offer, join(second))),
            case("another pin", "authentication", pinned_identity=bob_public.encode()),
            case("a classic issuer", "strength", pinned_identity=classic.encode()),
            case("another issuer's name", "authentication", issuer="carol"),
            case(
                "another collector's name",
                "authentication",
                terms=terms._replace(name="carol").encode(),
            ),
            case("another collector's keys", "authentication", fingerprint=random(32)),
            case(
                "another deployment",
                "authentication",
                terms=terms._replace(deployment=bytes(16)).encode(),
            ),
            case("another link id", "authentication", link_id=1),
            case("created too far ahead", "clock", now=NOW - 301),
            case("expired", "clock", now=NOW + 3600),
            case("lives too long", "lifetime", link_lifetime=3599),
            case("a short part", "malformed", part=bytes(31)),
        ],
    }


def keys():
    link_key, found = secret(), []
    for leaf, length in ((2**24 - 1, 32), (0, 32), (1, 1), (0x5A5A5A, 128)):
        planted = Link.plant(*SPAN, link_key)
        node = link_key
        for bit in f"{leaf:024b}":
            halves = symmetric.expand(node.reveal(), join(b"ska/v1 children"), 64)
            node = Secret(halves[32 * int(bit) :][:32])
        head = keyid.make_head(SPAN.id, leaf, length, int.from_bytes(random(4)))
        tag = symmetric.expand(node.reveal(), join(b"ska/v1 session tag", head), 4)
        found += planted.collect("", [keyid.parse(keyid.spell(head, tag))])[1]
    ids = [key.id for key in found]

    def with_bit(position):
        raw = flipped(keyid.read_hex(ids[1]), position)
        return [keyid.spell(raw[:12], raw[12:])]

    return {
        "link_key": link_key,
        "key_ids": ids,
        "expected": {"keys": [key.reveal() for key in found]},
        "negative": [
            case("collected twice", "no key", key_ids=[ids[0], ids[0]]),
            case("the tag altered", "no key", key_ids=with_bit(15)),
            case("the random bits altered", "no key", key_ids=with_bit(11)),
            case("the leaf altered", "no key", key_ids=with_bit(4)),
            case("the link id altered", "no key", key_ids=with_bit(0)),
            case("a version 4 UUID", "input", key_ids=[f"{ids[0][:14]}4{ids[0][15:]}"]),
        ],
    }


def as_hex(value):
    return (value.reveal() if isinstance(value, Secret) else value).hex()


if __name__ == "__main__":
    vectors = {
        "version": messages.VERSION,
        "functions": functions(),
        "enrolments": [enrolment(SCHEMES[name]) for name in ("hybrid", "quantum", "classic")],
        "invite": invite(),
        "calls": call(),
        "link": link(),
        "keys": keys(),
    }
    print(json.dumps(vectors, indent=1, default=as_hex))
