"""protocol.md: the invite, the envelope, messages and the exchange."""

import base64
import os
import re
from collections import namedtuple

from argon2.low_level import Type, hash_secret_raw
from nacl.public import PublicKey, SealedBox

from .notation import (
    Failure,
    check_tag,
    combine,
    decapsulate,
    derive,
    digest,
    each,
    encapsulate,
    encrypt,
    flag,
    generate,
    join,
    listed,
    mac,
    many,
    name,
    need,
    optional,
    public,
    seal,
    sized,
    split,
    text,
    u64,
    unseal,
)
from .trust import read_charter

ENROL, CALL, REKEY, REPLY, REFUSAL, REJOIN = range(1, 7)
STATUSES = ("answered", "changed", "quiet", "revoked", "superseded", "unknown")

Scheme = namedtuple("Scheme", "name shares kems signatures")
Terms = namedtuple("Terms", "deployment device_id name scheme cost wrap_ids")
Identity = namedtuple("Identity", "kems signatures kem_keys signature_keys")
Span = namedtuple("Span", "id created expires")
Route = namedtuple("Route", "urls ca proxy_ca credential")
Invite = namedtuple("Invite", "terms wrap_keys route expires secret pass_ vouching prefix replaces")
Grant = namedtuple("Grant", "chain_key mac_key recovery pass_ ticket span link_key")


def read_terms(data):
    scheme = listed(name, many(text), many(text), many(text))
    terms = Terms(*split(data, sized(16), sized(16), name, scheme, listed(u64, u64, u64), split))
    return terms._replace(scheme=Scheme(*terms.scheme))


def read_identity(data):
    return Identity(*split(data, many(text), many(text), split, split))


def read_span(data):
    return Span(*split(data, sized(4), u64, u64))


def fingerprint(identity):
    return digest("ska/v1 fingerprint", identity)


def wrap_kems(terms):
    return list(dict.fromkeys(terms.scheme.shares))


def with_wrap_keys(terms, keys):
    ids = each(lambda kem, key: digest("ska/v1 wrap key id", kem, key), wrap_kems(terms), keys)
    return terms._replace(wrap_ids=ids)


def read_invite(file):
    letters = re.sub(rb"[^A-Za-z0-9+/]", b"", file)
    found = set(re.findall(rb"BEGINSKAINVITE(.*?)(?:ENDSKAINVITE|$)", letters))
    need(len(found) == 1, "input")
    try:
        data = base64.b64decode(found.pop() + b"==")
        payload = data[:-32]
        need(payload[:1] == b"\2" and data[-32:] == digest("ska/v1 invite checksum", payload))
        vouching = optional(listed(read_charter, split, sized(32), bytes, bytes))
        more = listed(bytes, vouching, optional(name), flag, bytes)
        terms, keys, urls, ca, credential, expires, secret, (*rest, proxy_ca) = split(
            payload[1:], read_terms, split, many(text), bytes, bytes, u64, sized(32), more
        )
        need(with_wrap_keys(terms, keys) == terms)
    except Failure, ValueError:
        raise Failure("input") from None
    return Invite(terms, keys, Route(urls, ca, proxy_ca, credential), expires, secret, *rest)


def token_terms(terms, own_name, own_fingerprint):
    device_id = digest("ska/v2 token device", terms.device_id, own_fingerprint)[:16]
    return terms._replace(device_id=device_id, name=own_name)


def door_key(mac_key):
    return derive(mac_key, "ska/v2 door key")


def envelope(mac_key, pass_, stamp, message):
    return join(pass_, seal(door_key(mac_key), "ska/v2 letter", join(stamp, message), pass_))


def open_answer(mac_key, request, answer):
    """The status, the server's time, the stamp and the message."""
    bound = digest("ska/v2 envelope digest", request)
    receipt = unseal(door_key(mac_key), "ska/v2 receipt", answer, bound)
    fields = split(receipt, text, u64, bytes, bytes)
    need(fields[0] in STATUSES)
    return fields


def header(kind, device_id, counter):
    return b"SKA\1" + bytes([kind]) + device_id + counter.to_bytes(8)


def message(mac_key, head, body):
    return head + body + mac(mac_key, b"", head + body)


def message_digest(sent):
    return digest("ska/v1 request digest", sent)


def open_message(mac_key, data, answers=b""):
    """The header and the body."""
    check_tag(data[-32:], mac(mac_key, answers, data[:-32]))
    return data[:29], data[29:-32]


def reply_body(mac_key, sent, answer):
    head, body = open_message(mac_key, answer, message_digest(sent))
    need(head[:4] == sent[:4] and head[4] in (REPLY, REFUSAL) and head[5:] == sent[5:29])
    if head[4] == REFUSAL:
        raise Failure(text(body))
    return body


def open_reply(chain_key, sent, body):
    """The outcome, the link lifetime and the result."""
    return split(unseal(chain_key, "ska/v1 reply", body, message_digest(sent)), text, u64, bytes)


def propose(terms, wrap_keys):
    """E1: the proposal, the shares and the ephemeral private keys."""
    terms_digest = digest("ska/v1 terms", terms)
    keys = dict(zip(wrap_kems(terms), wrap_keys, strict=True))
    shares, wrapped = [os.urandom(32) for _ in terms.scheme.shares], []
    for i, (kem, share) in enumerate(zip(terms.scheme.shares, shares, strict=True)):
        if kem == "X25519":
            wrapped.append(SealedBox(PublicKey(keys[kem])).encrypt(share))
        else:
            secret, ct = encapsulate(kem, keys[kem])
            key = combine("ska/v1 share key", [terms_digest, i, ct], secret)
            wrapped.append(ct + encrypt(key, share, b""))
    ephemeral = generate(terms.scheme.kems)
    proposal = join(terms_digest, wrapped, each(public, terms.scheme.kems, ephemeral))
    return proposal, shares, ephemeral


def accept(terms, own_fingerprint, prior, proposal, shares, ephemeral, grant):
    """The rest of E1, and E4."""
    proposed = digest("ska/v1 proposal", own_fingerprint, proposal)
    combined = combine("ska/v1 combined secret", proposed, prior, *shares)
    derived = hash_secret_raw(combined, proposed, *terms.cost, 32, Type.ID, 0x13)
    cts, span, sealed, papers = split(grant, split, read_span, bytes, listed(bytes, bytes))
    fresh = each(decapsulate, terms.scheme.kems, ephemeral, cts)
    transcript = digest("ska/v1 transcript", proposed, cts, span)
    grant_key = combine("ska/v1 grant key", transcript, derived, *fresh)
    root = unseal(grant_key, "ska/v1 grant", sealed, transcript)
    master = combine("ska/v1 master secret", transcript, root, derived, *fresh)
    chain_key, mac_key = derive(master, "ska/v1 chain"), derive(master, "ska/v1 mac key")
    recovery = derive(chain_key, "ska/v2 recovery secret")
    link_key = derive(master, "ska/v1 server link", span)
    return Grant(chain_key, mac_key, recovery, *papers, span, link_key)
