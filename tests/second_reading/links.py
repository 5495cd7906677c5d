"""links.md: prekeys, offers and session keys."""

import secrets
import uuid
from dataclasses import dataclass, field

from .notation import (
    check_tag,
    combine,
    decapsulate,
    derive,
    each,
    join,
    listed,
    name,
    need,
    public_key,
    sized,
    split,
    u64,
    verify,
)
from .protocol import Span, fingerprint, read_span


def next_prekey_number(latest, time_ms):
    return time_ms if time_ms > latest else latest + 1 + time_ms % 65_536


def check_prekey(deployment, identity, signed):
    """The prekey's number and keys."""
    body = verify(identity.signatures, identity.signature_keys, "ska/v2 prekey", signed)
    *owner, number, keys = split(body, sized(16), sized(32), u64, split)
    need(owner == [deployment, fingerprint(identity)])
    each(public_key, identity.kems, keys)
    return number, keys


def collect_offer(terms, own_fingerprint, prekeys, issuer, pin, link_id, signed, part):
    """L4, steps 2 to 5: the span and the link key."""
    offer = verify(pin.signatures, pin.signature_keys, "ska/v1 offer", signed)
    fields, party = split(offer), listed(name, sized(32))
    *ends, span, cts = split(join(*fields[:5]), sized(16), party, party, read_span, split)
    number = split(join(*fields[5:]), u64)[0] if fields[5:] else 0
    need(number or not fields[5:])
    expected = [terms.deployment, [issuer, fingerprint(pin)], [terms.name, own_fingerprint]]
    need(ends == expected and int.from_bytes(span.id) == link_id, "authentication")
    need(0 < span.expires - span.created <= 14 * 86_400, "lifetime")
    need(number in prekeys, "prekey")
    shared = each(decapsulate, terms.scheme.kems, prekeys[number], cts)
    return span, combine("ska/v1 peer link", offer, part, *shared)


def read_key_id(key_id):
    """The link id, the leaf and the key's length."""
    need(key_id.version == 8, "input")
    bits = f"{key_id.int:0128b}"
    free = bits[:48] + bits[52:64] + bits[66:]
    return int(free[:32], 2), int(free[32:56], 2), int(free[56:63], 2) + 1


def session_key(node, height, leaf, head, size):
    """The key and the tag of a leaf below `node`."""
    for bit in f"{leaf:024b}"[24 - height :]:
        children = derive(node, "ska/v1 children", size=64)
        node = children[32:] if bit == "1" else children[:32]
    key = derive(node, "ska/v1 session key", head, size=size)
    return key, derive(node, "ska/v1 session tag", head, size=4)


@dataclass
class Link:
    """It keeps its root and a list of taken leaves, so it lacks the tree's forward secrecy."""

    span: Span
    key: bytes
    fetched: bool = False
    taken: set = field(default_factory=set)

    @property
    def id(self):
        return int.from_bytes(self.span.id)

    def issue(self, size):
        leaf = len(self.taken)
        self.taken.add(leaf)
        free = f"{self.id:032b}{leaf:024b}{size - 1:07b}{secrets.randbits(27):027b}"
        head = int(free[:48] + "1000" + free[48:60] + "10" + free[60:], 2).to_bytes(12)
        key, tag = session_key(self.key, 24, leaf, head, size)
        return uuid.UUID(bytes=head + tag), key

    def collect(self, key_id):
        link_id, leaf, size = read_key_id(key_id)
        need(link_id == self.id and leaf not in self.taken, "no key")
        key, tag = session_key(self.key, 24, leaf, key_id.bytes[:12], size)
        check_tag(key_id.bytes[12:], tag, "no key")
        self.taken.add(leaf)
        return key
