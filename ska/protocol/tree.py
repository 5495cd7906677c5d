"""Session keys: the leaves of a binary hash tree under a link key.

A link holds the roots of the subtrees whose leaves are all untaken. Taking a leaf replaces
its ancestor with the siblings on the path, so no taken leaf can be computed again.

A node is 36 bytes: its first leaf (3), its height (1) and its secret (32). Nodes are kept in
order, and never share a first leaf, so a search by bytes stops short of the secrets.
"""

import hmac
import struct
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from ska.errors import KeyUnavailable
from ska.protocol import keyid, labels
from ska.protocol.crypto.secret import KEY_BYTES, Random, Secret
from ska.protocol.crypto.symmetric import expand
from ska.protocol.encoding import join

HEIGHT = 24
LEAVES = 1 << HEIGHT
# Any 2n leaves in a row need hardly more than n nodes, so two whole batches fit in any order.
MAX_NODES = 1 << 17
MAX_BATCH = 100_000
MAX_SKEW = 300
NODE_BYTES = 4 + KEY_BYTES

_SALT = struct.Struct(">I")
_CHILDREN = join(labels.CHILDREN)
# Each lacks only the head of a key id, whose length is fixed.
_KEY, _TAG = (
    join(label, bytes(keyid.HEAD_BYTES))[: -keyid.HEAD_BYTES]
    for label in (labels.SESSION_KEY, labels.SESSION_TAG)
)


class SessionKey:
    """A key, and the id by which the other end collects it."""

    __slots__ = ("_key", "expires_at", "id", "peer")

    def __init__(self, key_id: str, key: bytes, peer: str, expires_at: int) -> None:
        self.id = key_id
        self._key = Secret(key)
        self.peer = peer
        self.expires_at = expires_at
        """The Unix time until which the key can be collected."""

    def reveal(self) -> bytes:
        return self._key.reveal()

    def __repr__(self) -> str:
        return f"<SessionKey {self.id} with {self.peer}>"


class Link(NamedTuple):
    id: int
    created: int
    expires: int
    nodes: Secret

    @classmethod
    def plant(cls, link_id: int, created: int, expires: int, key: Secret) -> Link:
        return cls(link_id, created, expires, Secret(HEIGHT.to_bytes(4) + key.reveal()))

    @property
    def unissued(self) -> int:
        """How many keys an issuer, who takes them in order, has left."""
        return LEAVES - int.from_bytes(self.nodes.reveal()[:3]) if self.nodes else 0

    def issue(
        self, peer: str, count: int, length: int, random: Random
    ) -> tuple[Link, list[SessionKey]]:
        nodes = self._unpack()
        first = LEAVES - self.unissued
        fresh = random(_SALT.size * count)
        keys = []
        for index, (salt,) in enumerate(_SALT.iter_unpack(fresh), first):
            leaf = _take(nodes, index)
            head = keyid.make_head(self.id, index, length, salt)
            name = keyid.spell(head, expand(leaf, _TAG + head, keyid.TAG_BYTES))
            keys.append(SessionKey(name, expand(leaf, _KEY + head, length), peer, self.expires))
        return self._holding(nodes), keys

    def collect(self, peer: str, ids: Sequence[keyid.KeyId]) -> tuple[Link, list[SessionKey]]:
        nodes = self._unpack()
        keys = []
        for _, index, length, head, tag in ids:
            leaf = _take(nodes, index)
            if not hmac.compare_digest(tag, expand(leaf, _TAG + head, keyid.TAG_BYTES)):
                raise KeyUnavailable(f"{peer} issued no key with that id; check it for a typo")
            key = expand(leaf, _KEY + head, length)
            keys.append(SessionKey(keyid.spell(head, tag), key, peer, self.expires))
        return self._holding(nodes[-MAX_NODES:]), keys

    def _unpack(self) -> list[bytes]:
        packed = self.nodes.reveal()
        return [packed[at : at + NODE_BYTES] for at in range(0, len(packed), NODE_BYTES)]

    def _holding(self, nodes: list[bytes]) -> Link:
        return Link(self.id, self.created, self.expires, Secret(b"".join(nodes)))


def _take(nodes: list[bytes], index: int) -> bytes:
    """Return leaf `index`, and leave in `nodes` only what yields the other leaves."""
    at = bisect_right(nodes, (index << 8 | 0xFF).to_bytes(4)) - 1
    if at < 0 or (index ^ int.from_bytes(nodes[at][:3])) >> nodes[at][3]:
        raise KeyUnavailable(
            "that key was already collected, or fell too far behind newer ones; "
            "each key is given once, so ask the issuer for another"
        )
    node = nodes.pop(at)
    secret = node[4:]
    for height in range(node[3] - 1, -1, -1):
        children = expand(secret, _CHILDREN, 2 * KEY_BYTES)
        place = (((index >> height ^ 1) << height) << 8 | height).to_bytes(4)
        if index >> height & 1:
            nodes.insert(at, place + children[:KEY_BYTES])
            secret = children[KEY_BYTES:]
            at += 1
        else:
            nodes.insert(at, place + children[KEY_BYTES:])
            secret = children[:KEY_BYTES]
    return secret


def collect_across(
    links: dict[int, Link], peer: str, ids: Sequence[keyid.KeyId]
) -> tuple[dict[int, Link], list[SessionKey]]:
    """Collect a batch that may span links, all or nothing. Return the links that changed."""
    batches: dict[int, list[keyid.KeyId]] = {}
    for key_id in ids:
        batches.setdefault(key_id.link, []).append(key_id)
    changed, found = {}, {}
    for link_id, batch in batches.items():
        changed[link_id], keys = links[link_id].collect(peer, batch)
        found[link_id] = iter(keys)
    return changed, [next(found[key_id.link]) for key_id in ids]
