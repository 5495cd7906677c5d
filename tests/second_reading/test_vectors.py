"""The second reading against the vectors. The functions here add the server's side of each."""

import json
import struct
from pathlib import Path
from uuid import UUID

import pytest
from nacl.public import PrivateKey, SealedBox

from . import links, protocol, trust
from .device import RESULTS
from .notation import (
    Failure,
    check_tag,
    combine,
    decapsulate,
    derive,
    flag,
    join,
    listed,
    mac,
    many,
    name,
    need,
    optional,
    public,
    sized,
    split,
    text,
    u64,
    unseal,
    verify,
)

VECTORS = Path(__file__).parents[1] / "vectors"
raw = bytes.fromhex


def plain(value):
    """A value as the vectors write it, without the names of its members."""
    match value:
        case bytes():
            return value.hex()
        case dict():
            return plain(list(value.values()))
        case list() | tuple():
            return [plain(member) for member in value]
    return value


def envelope(v):
    try:
        pass_, sealed = split(raw(v["request"]), bytes, bytes)
    except Failure:
        raise Failure("authentication") from None
    opened = split(unseal(raw(v["pass_key"]), "ska/v2 pass", pass_, b""), sized(16), u64, sized(32))
    letter = split(unseal(opened[2], "ska/v2 letter", sealed, pass_), bytes, bytes)
    return (
        opened,
        letter,
        protocol.open_answer(raw(v["mac_key"]), raw(v["request"]), raw(v["answer"])),
    )


def stamp(v):
    try:
        mark, tag = split(raw(v["stamp"]), bytes, bytes)
        need(tag == mac(raw(v["stamp_key"]), mark))
        return split(mark, sized(16), u64, sized(16))
    except Failure:
        raise Failure("ignored") from None


def invite(v):
    read = protocol.read_invite(v["file"].encode())
    urls, ca, proxy_ca, credential = read.route
    own = protocol.token_terms(read.terms, v["device_name"], raw(v["device_fingerprint"]))
    return join(*read.terms), read.wrap_keys, urls, ca, credential, *read[3:], proxy_ca, join(*own)


def charters(v):
    first = trust.first_charter(raw(v["deployment"]), raw(v["first"]))
    return trust.follow(first, map(raw, v["later"])), trust.signer(raw(v["seed"]))


def cards(v):
    deployment, origin, number, keys = v["charter"].values()
    charter = trust.Charter(raw(deployment), raw(origin), number, [*map(raw, keys)])
    card = [*map(raw, v["warrants"])], raw(v["attestation"])
    return [trust.check_card(charter, v["device_name"], raw(v["fingerprint"]), *card)]


def prekey(v):
    identity, latest = protocol.read_identity(raw(v["identity"])), v["latest_number"]
    number, keys = links.check_prekey(raw(v["deployment"]), identity, raw(v["signed_prekey"]))
    need(latest < number <= max(latest + 65_536, (v["now"] + 300) * 1000), "prekey")
    return v["deployment"], protocol.fingerprint(identity), number, keys


def link(v):
    prekeys = {int(number): [*map(raw, keys)] for number, keys in v["prekeys"].items()}
    terms, pin = (
        protocol.read_terms(raw(v["terms"])),
        protocol.read_identity(raw(v["pinned_identity"])),
    )
    offered = v["link_id"], raw(v["signed_offer"]), raw(v["part"])
    return links.collect_offer(terms, raw(v["fingerprint"]), prekeys, v["issuer"], pin, *offered)[
        1:
    ]


def exchange(v, terms, identity, prior, proposal, grant):
    box = SealedBox(PrivateKey(raw(v["wrap_private_keys"]["X25519"])))
    shares = [box.decrypt(wrapped) for wrapped in split(proposal, bytes, split, split)[1]]
    ephemeral, own = [*map(raw, v["ephemeral_private_keys"])], protocol.fingerprint(identity)
    keys = protocol.accept(terms, own, prior, proposal, shares, ephemeral, grant)
    door_key = protocol.door_key(keys.mac_key)
    return keys.chain_key, keys.mac_key, door_key, keys.recovery, [keys.pass_, keys.ticket]


def rekey(v):
    terms, identity = (
        protocol.read_terms(raw(v["terms"])),
        protocol.read_identity(raw(v["identity"])),
    )
    chain_key, mac_key, sent = raw(v["chain_key"]), raw(v["mac_key"]), raw(v["request"])
    head, body = protocol.open_message(mac_key, sent)
    call = unseal(chain_key, "ska/v1 request", body, head)
    operation, (proposal, signed, renews) = split(call, text, listed(bytes, bytes, flag))
    need((head[4], operation) == (protocol.REKEY, "rekey"))
    number, _ = links.check_prekey(terms.deployment, identity, signed)
    reply = protocol.reply_body(mac_key, sent, raw(v["reply"]))
    grant, prior = (
        protocol.open_reply(chain_key, sent, reply)[2],
        derive(chain_key, "ska/v1 rekey secret"),
    )
    return *exchange(v, terms, identity, prior, proposal, grant), number, renews


def rejoin(v):
    first, sent = raw(v["first_request"]), raw(v["request"])
    ticket, identity, signed = split(sent[29:-32], bytes, protocol.read_identity, bytes)
    record = split(
        unseal(raw(v["ticket_key"]), "ska/v2 ticket", ticket, b""),
        *(bytes, sized(32), text, u64, u64, sized(32), text, text, optional(u64), bytes),
    )
    terms, recovery = protocol.read_terms(record[0]), record[5]
    mac_key = derive(recovery, "ska/v2 rejoin mac key")
    assert protocol.open_message(mac_key, first)[1] == join(ticket, b"", b"")
    opening = split(protocol.reply_body(mac_key, first, raw(v["first_reply"])), bytes, u64)
    protocol.open_message(mac_key, sent)
    need(protocol.fingerprint(identity) == record[1], "authentication")
    application = verify(identity.signatures, identity.signature_keys, "ska/v2 application", signed)
    signed_prekey, keeps, proposal, _, _ = split(application, bytes, flag, bytes, split, bytes)
    number, _ = links.check_prekey(terms.deployment, identity, signed_prekey)
    grant = protocol.reply_body(mac_key, sent, raw(v["reply"]))
    keys = exchange(v, terms, identity, recovery, proposal, grant)
    return *keys, record, opening, number, keeps, protocol.message_digest(sent)[:8]


HELD = many(listed(u64, u64, flag))
STATEMENT = listed(name, sized(0, 32), HELD, HELD, optional(many(listed(text, text, text, text))))
ARGUMENTS = {
    "lookup": listed(name, sized(0, 32), u64, u64),
    "offer": listed(bytes, optional(u64)),
    "fetch": listed(name, u64, sized(32)),
    "papers": lambda data: split(sized(0)(data)),
    "cards": listed(many(name), u64),
    "sync": listed(text, u64, many(STATEMENT), bytes, sized(32)),
}


def operations(v):
    operation, arguments = split(raw(v["call"]), text, bytes)
    return operation, ARGUMENTS[operation](arguments), RESULTS[operation](raw(v["result"]))


def refresh(v):
    """refresh.md, for one round."""
    roles = "issuer", "collector"
    private = [raw(v[role]["private_key"]) for role in roles]
    keys = [public("X25519", key) for key in private]
    assert keys[0] < keys[1]
    fields = [v["issuer"]["name"], keys[0], v["collector"]["name"], keys[1], v["output"]]
    context = join(*filter(None, fields))
    gate = combine("ska/v1 wireguard gate", context, decapsulate("X25519", private[0], keys[1]))
    heads = {role: b"\1" + derive(gate, "ska/v1 wireguard route", role)[:16] for role in roles}
    (first, second, _), (challenge, later, _) = (map(raw, v[role]["nonces"]) for role in roles)
    layout = struct.Struct("16s16s?16s32s")

    def state(role, *fields):
        body = heads[role] + layout.pack(*fields)
        return body + mac(gate, body)

    def hear(role, title):
        body, tag = raw(v[title])[:-32], raw(v[title])[-32:]
        need(len(body) == 98 and body.startswith(heads[role]), "authentication")
        check_tag(tag, mac(gate, body))
        return layout.unpack(body[17:])

    def agreed(challenge, key_id):
        bound = [context, challenge, key_id]
        secret = combine("ska/v1 wireguard round", bound, raw(v["session_key"]), gate)
        return [derive(secret, f"ska/v1 wireguard {use}") for use in ("psk", "offer", "receipt")]

    sent = [state("issuer", first, b"", False, b"", b"")]
    sent.append(state("collector", challenge, hear("issuer", "greeting")[0], True, b"", b""))

    nonce, echo, *_ = hear("collector", "challenge")
    need(echo == first, "no I3")
    issuers, pledge, awaited = agreed(nonce, issued := UUID(v["key_id"]).bytes)
    sent.append(state("issuer", second, nonce, False, issued, pledge))

    nonce, echo, _, key_id, proof = hear("issuer", "announcement")
    need(echo == challenge and links.read_key_id(UUID(bytes=key_id))[2] == 127, "no C2")
    collectors, pledge, receipt = agreed(challenge, key_id)
    need(proof == pledge, "no C3")
    sent.append(state("collector", later, nonce, False, key_id, receipt))

    need(hear("collector", "receipt")[4] == awaited, "no I1")
    return sent, [issuers, collectors]


def sections():
    vectors = json.loads((VECTORS / "v2.json").read_text())
    del vectors["version"]
    for title, section in vectors.items():
        for vector in section if isinstance(section, list) else [section]:
            yield globals()[title], vector


def test_key_ids_give_their_keys():
    """Only v1.json has any."""
    v = json.loads((VECTORS / "v1.json").read_text())["keys"]

    def collect(key_ids):
        link = links.Link(protocol.Span(raw("01020304"), 0, 0), raw(v["link_key"]))
        return [link.collect(UUID(key_id)).hex() for key_id in key_ids]

    assert collect(v["key_ids"]) == v["expected"]["keys"]
    for case in v["negative"]:
        with pytest.raises(Failure, match=case["error"]):
            collect(case["key_ids"])


@pytest.mark.parametrize(("read", "vector"), list(sections()))
def test_a_vector_gives_what_it_expects(read, vector):
    assert plain(read(vector)) == plain(vector["expected"])


@pytest.mark.parametrize(
    ("read", "vector"),
    [
        pytest.param(read, vector | case, id=f"{read.__name__}: {case['name']}")
        for read, vector in sections()
        for case in vector["negative"]
    ],
)
def test_a_negative_case_fails_as_it_says(read, vector):
    with pytest.raises(Failure) as failure:
        read(vector)
    assert failure.value.args == (vector["error"],)
