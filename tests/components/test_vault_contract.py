"""What every vault must do."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ska.errors import ConfigError, ProtocolError
from ska.protocol import shares
from ska.protocol.crypto.secret import Secret
from ska.protocol.shares import WrapKey
from ska.server.vault import VaultUnavailable
from ska.server.vault.cosmian import CosmianVault
from ska.server.vault.embedded import EmbeddedVault
from tests.harness.services import Cosmian

KEMS = ("ML-KEM-768", "ML-KEM-1024", "X25519")
TERMS = bytes(32)


@pytest.fixture(scope="module", params=["embedded", "cosmian", "cosmian on softhsm"])
def open_vault(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vault")
    if request.param == "embedded":
        EmbeddedVault(folder).create()
        yield lambda: EmbeddedVault(folder)
    elif request.param == "cosmian":
        shared = request.getfixturevalue("kms")
        yield lambda: CosmianVault.from_file(shared.config)
    else:
        with Cosmian(folder, softhsm=True) as kms:
            yield lambda: CosmianVault.from_file(kms.config)


@pytest.fixture
def vault(open_vault):
    with closing(open_vault()) as opened:
        yield opened


def create(vault, kem):
    handle, public = vault.create_wrap_key(kem)
    return handle, WrapKey(kem, public)


def wrap(key):
    share = Secret(os.urandom(32))
    return share, shares.wrap(key, share, TERMS, 0)


def unwrap(vault, *items):
    """Each item is a handle, a KEM and a wrapped share."""
    inputs = [(handle, kem, shares.vault_input(kem, box)) for handle, kem, box in items]
    opened, _ = vault.unwrap(inputs)
    pairs = zip(items, opened, strict=True)
    return [shares.unwrap(kem, box, secret, TERMS, 0) for (_, kem, box), secret in pairs]


def test_the_largest_batch_comes_back_in_order_after_reopening(vault, open_vault):
    keys = ([create(vault, kem) for kem in KEMS] * 6)[:16]
    sent, boxes = zip(*(wrap(key) for _, key in keys), strict=True)
    items = [(handle, key.kem, box) for (handle, key), box in zip(keys, boxes, strict=True)]
    with closing(open_vault()) as reopened:
        assert unwrap(reopened, *items) == list(sent)


def test_each_unwrap_draws_a_new_root_key(vault):
    handle, key = create(vault, "X25519")
    item = handle, key.kem, wrap(key)[1]
    roots = {vault.unwrap([item])[1].reveal() for _ in range(8)}
    assert [len(root) for root in roots] == [32] * 8


@pytest.mark.parametrize("kem", KEMS)
def test_a_bad_share_is_the_senders_fault(vault, kem):
    (handle, key), (_, other) = create(vault, kem), create(vault, kem)
    share, box = wrap(key)
    altered = [bytes([box[0] ^ 1]) + box[1:], box[:-1] + bytes([box[-1] ^ 1])]
    for bad in (*altered, bytes(len(box)), wrap(other)[1]):
        with pytest.raises(ProtocolError):
            unwrap(vault, (handle, kem, bad))
    assert unwrap(vault, (handle, kem, box)) == [share]


@pytest.mark.parametrize("kem", KEMS)
def test_a_destroyed_wrap_key_is_gone_and_others_stay(vault, kem):
    (handle, key), (kept, other) = create(vault, kem), create(vault, kem)
    share, box = wrap(key)
    assert unwrap(vault, (handle, kem, box)) == [share]
    vault.destroy(handle)
    vault.destroy(handle)
    with pytest.raises(VaultUnavailable):
        unwrap(vault, (handle, kem, box))
    share, box = wrap(other)
    assert unwrap(vault, (kept, kem, box)) == [share]


def test_a_storage_key_is_released_until_it_is_destroyed(vault, open_vault):
    key = Secret(os.urandom(32))
    handle, protected = vault.protect(key)
    assert key.reveal() not in protected
    with closing(open_vault()) as reopened:
        assert reopened.release(handle, protected) == key
    vault.destroy(handle)
    with pytest.raises(VaultUnavailable):
        vault.release(handle, protected)


def test_an_unknown_kem_is_a_configuration_error(vault):
    for attempt in (vault.check, vault.create_wrap_key):
        with pytest.raises(ConfigError, match="ML-KEM-769"):
            attempt("ML-KEM-769")


def test_threads_get_their_own_answers(vault):
    handle, key = create(vault, "ML-KEM-768")
    sent, boxes = zip(*(wrap(key) for _ in range(64)), strict=True)
    with ThreadPoolExecutor(8) as pool:
        got = pool.map(lambda box: unwrap(vault, (handle, key.kem, box))[0], boxes)
        assert tuple(got) == sent
