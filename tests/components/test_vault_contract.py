"""What every vault must do."""

import os
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from ska.errors import ConfigError, ProtocolError, Unavailable
from ska.protocol import shares
from ska.protocol.crypto.kem import find
from ska.protocol.crypto.secret import Secret
from ska.protocol.shares import WrapKey
from ska.server import restore, rotation
from ska.server.service import checks
from ska.server.vault import KeyLost, VaultUnavailable, kinds
from ska.server.vault.embedded import EmbeddedVault
from tests.fleet.support import DAY, back_up, keep_up
from tests.harness import agree
from tests.harness.services import Cosmian, wait_for
from tests.harness.vaults import KeyFile, moved_away
from tests.server.support import bring_back, tls_client

KEMS = ("ML-KEM-768", "ML-KEM-1024", "X25519")
TERMS = bytes(32)


@pytest.fixture(
    scope="module",
    params=["embedded", "keyfile", "transit", "pkcs11", "cosmian", "cosmian on softhsm"],
)
def holder(request, tmp_path_factory):
    if request.param == "embedded":
        yield SimpleNamespace(config=None)
    elif request.param == "cosmian on softhsm":
        with Cosmian(tmp_path_factory.mktemp("vault"), softhsm=True) as kms:
            yield kms
    else:
        yield request.getfixturevalue(request.param.replace("cosmian", "kms"))


@pytest.fixture
def open_vault(holder, tmp_path):
    if not holder.config:
        EmbeddedVault(tmp_path).create()
    return lambda: kinds.open_vault(tmp_path, holder.config)


@pytest.fixture
def vault(open_vault):
    with closing(open_vault()) as opened:
        yield opened


def assert_erased(holder, use):
    """A key file holds nothing to erase, so a kept copy of a handle still opens, as documented."""
    if isinstance(holder, KeyFile):
        use()
    else:
        with pytest.raises(VaultUnavailable):
            use()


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


@pytest.mark.parametrize("kem", KEMS)
def test_an_imported_key_opens_its_shares_until_it_is_destroyed(holder, vault, kem):
    private, public = find(kem).generate(os.urandom)
    handle, (share, box) = vault.import_wrap_key(kem, private), wrap(WrapKey(kem, public))
    assert unwrap(vault, (handle, kem, box)) == [share]
    vault.destroy(handle)
    assert_erased(holder, lambda: unwrap(vault, (handle, kem, box)))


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
def test_a_destroyed_wrap_key_is_gone_and_others_stay(holder, vault, kem):
    (handle, key), (kept, other) = create(vault, kem), create(vault, kem)
    share, box = wrap(key)
    assert unwrap(vault, (handle, kem, box)) == [share]
    vault.destroy(handle)
    vault.destroy(handle)
    assert_erased(holder, lambda: unwrap(vault, (handle, kem, box)))
    share, box = wrap(other)
    assert unwrap(vault, (kept, kem, box)) == [share]


def test_a_storage_key_is_released_until_it_is_destroyed(holder, vault, open_vault):
    key = Secret(os.urandom(32))
    handle, protected = vault.protect(key)
    assert key.reveal() not in b"".join([protected, *map(b64decode, handle.split(":")[2:])])
    with closing(open_vault()) as reopened:
        assert reopened.release(handle, protected) == key
    vault.destroy(handle)
    assert_erased(holder, lambda: vault.release(handle, protected))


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


@pytest.mark.parametrize("handle", ["0123456789abcdef", f"other:ska-{'0' * 32}:AAAA"])
def test_a_key_of_another_vault_is_lost_and_not_away(vault, handle):
    with pytest.raises(KeyLost):
        vault.release(handle, b"")
    vault.destroy(handle)


def handles(site):
    return {
        h for t in ("wrap_keys", "storage_keys") for (h,) in site.query(f"SELECT handle FROM {t}")
    }


def test_rotation_keeps_devices_and_invites_and_then_erases_the_old_keys(holder, deploy):
    site = deploy(kms=holder.config, backup_days=1)
    alice, invite, file, old = site.enrol(), site.invite(), back_up(site), handles(site)
    rotation.rotate(site.server)
    alice.rekey()
    agree(site.use(invite), alice)
    assert restore.check(site.path, file).devices == 2
    keep_up(site, 4 * DAY, step=DAY // 2)
    assert not old & handles(site)
    assert_erased(holder, lambda: restore.check(site.path, file))
    checks.check_vault(site.directory)
    alice.rekey()


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_a_backup_and_the_vault_bring_back_a_lost_store(holder, deploy, store):
    site = deploy(f"embedded-{store}", kms=holder.config)
    alice, file = site.enrol("alice"), back_up(site)
    rotation.rotate(site.server)
    site.lose_store()
    (site.path / "store.key").unlink()
    assert bring_back(site, file).suspended == 1
    site.configure()
    site.server.confirm(None)
    alice.sync()
    alice.rekey()
    agree(alice, site.enrol())


def test_an_outage_is_told_truly_and_stops_only_what_needs_the_vault(holder, deploy):
    site = deploy(kms=holder.config, nodes=1).start()
    alice, bob, carol, invite = site.enrol(), site.enrol(), site.enrol(), site.invite()
    home, away = site.file("home"), holder.away() if holder.config else None
    with tls_client(site) as client:
        with away or moved_away(site.path / "vault.json"):
            with pytest.raises(Unavailable, match="its vault; nothing is lost"):
                site.use(invite, home)
            agree(alice, bob)
            site.server.revoke(carol.name)
            with pytest.raises(VaultUnavailable) as cause:
                checks.check_vault(site.directory)
            # A missing vault.json does not come back by itself.
            assert isinstance(cause.value, KeyLost) == (not away)
            health = client.get("/health").json()
            assert health["status"] == ("degraded" if away else "failing"), health
        agree(site.use(invite, home), alice)
        wait_for(lambda: client.get("/health").json() == {"status": "ok"}, "good health")
