"""The key tree and key ids, on seeded random cases."""

import hashlib
import hmac
import os
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ska.errors import KeyUnavailable
from ska.protocol import keyid, tree
from ska.protocol.crypto.secret import Secret
from ska.protocol.encoding import join
from ska.protocol.tree import Link

ROOT = bytes(range(32))
LEAF = st.integers(0, 40) | st.integers(0, tree.LEAVES - 1) | st.just(tree.LEAVES - 1)


def planted():
    return Link.plant(7, 0, 3600, Secret(ROOT))


def block(key, *info):
    return hmac.digest(key, join(*info) + b"\x01", hashlib.sha512)


def by_the_book(index):
    """The id and key of a leaf, straight from the root."""
    node = ROOT
    for bit in f"{index:024b}":
        node = block(node, b"ska/v1 children")[32 * int(bit) :][:32]
    head = keyid.make_head(7, index, 32, index * 7919)
    tag = block(node, b"ska/v1 session tag", head)[:4]
    return keyid.parse(keyid.spell(head, tag)), block(node, b"ska/v1 session key", head)[:32]


@given(st.lists(LEAF, max_size=30))
def test_each_leaf_comes_once_in_any_order_and_the_rest_remain(indices):
    link, taken = planted(), set()
    for index in indices:
        key_id, expected = by_the_book(index)
        if index in taken:
            with pytest.raises(KeyUnavailable, match="already collected"):
                link.collect("a", [key_id])
        else:
            link, [key] = link.collect("a", [key_id])
            assert key.reveal() == expected
            taken.add(index)
    assert sum(1 << node[3] for node in link._unpack()) == tree.LEAVES - len(taken)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(1, 128), st.randoms())
def test_issuer_and_collector_agree(batches, length, random):
    issuer, keys = planted(), []
    for count in batches:
        issuer, more = issuer.issue("b", count, length, random.randbytes)
        keys += more
    assert issuer.unissued == tree.LEAVES - len(keys)
    assert len(issuer._unpack()) <= tree.HEIGHT
    random.shuffle(keys)
    _, got = planted().collect("a", [keyid.parse(key.id) for key in keys])
    assert [key.reveal() for key in got] == [key.reveal() for key in keys]
    assert {len(key.reveal()) for key in got} == {length}


def test_past_the_node_limit_the_oldest_uncollected_keys_are_forgotten():
    _, keys = planted().issue("b", 2 * tree.MAX_NODES + 200, 32, os.urandom)
    ids = [keyid.parse(key.id) for key in keys]
    link, _ = planted().collect("a", ids[1::2])
    assert len(link._unpack()) == tree.MAX_NODES
    with pytest.raises(KeyUnavailable, match="too far behind"):
        link.collect("a", ids[:1])
    assert link.collect("a", ids[400:401])[1][0].reveal() == keys[400].reveal()


@given(st.integers(0, 2**32 - 1), LEAF, st.integers(1, 128), st.integers(0, 2**27 - 1))
def test_an_id_is_a_version_8_uuid_that_keeps_its_fields(link, leaf, length, salt):
    text = keyid.spell(keyid.make_head(link, leaf, length, salt), b"tag!")
    parsed = uuid.UUID(text)
    assert (str(parsed), parsed.version, parsed.variant) == (text, 8, uuid.RFC_4122)
    assert keyid.parse(text)[:3] == (link, leaf, length)
    assert parsed.int >> 32 & 0x7FFFFFF == salt
