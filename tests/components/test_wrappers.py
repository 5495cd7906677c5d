"""What is special to a key file, to Transit and to PKCS#11."""

import base64
import os
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from ska.errors import ConfigError
from ska.protocol.crypto.secret import Secret
from ska.server import rotation
from ska.server.service.upkeep import Upkeep
from ska.server.vault import KeyLost, VaultUnavailable, kinds, kms_config
from ska.server.vault import transit as transit_engine
from tests.harness import agree
from tests.harness.commands import refused
from tests.harness.services import free_port
from tests.harness.vaults import KeyFile, write_kms

KEY = Secret(os.urandom(32))
TRANSIT = 'kind = "transit"\ntoken_file = "word"\n'


def opened(file):
    return closing(kinds.open_vault(file.parent, file))


def init_fails(folder, **settings):
    file = write_kms(folder / "kms.toml", **settings)
    line = refused("init", "--dir", folder / "server", "--url", "https://localhost", "--kms", file)
    assert not list((folder / "server").iterdir())
    return line


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('kind = "openbao"', "write transit"),
        ("kind = [1]", "kind must be one of"),
        ('kind = "key-file"', "add key_file"),
        ('kind = "key-file"\nkey_file = "missing"', "No such file"),
        ('kind = "key-file"\nkey_file = "word"', "openssl rand"),
        ('kind = "key-file"\nkey = "hunter2"', "not a setting"),
        ('kind = "transit"\nurl = "https://vault:8200"', "set token_file"),
        (TRANSIT + 'url = "http://vault.example.org:8200"', "in the clear"),
        (TRANSIT + 'url = "http://127.0.0.1.example.org:8200"', "in the clear"),
        (TRANSIT + 'url = "https://vault:8200"\nmount = "../sys"', "a path in Vault"),
        (TRANSIT + 'url = "https://vault:8200"\nnamespace = "a\\n"', "a path in Vault"),
        ('kind = "pkcs11"\nmodule = "m.so"\ntoken = "ska"', "add pin_file"),
        ('kind = "pkcs11"\nmodule = "m.so"\ntoken = "ska"\npin = "hunter2"', "not a setting"),
    ],
)
def test_each_mistake_in_the_file_is_named(tmp_path, text, words):
    (tmp_path / "word").write_text("hunter2\n")
    (tmp_path / "kms.toml").write_text(text)
    with pytest.raises(ConfigError, match=words) as failure:
        kms_config.load(tmp_path / "kms.toml")
    assert "hunter2" not in str(failure.value)


def test_a_key_file_is_the_same_however_it_is_saved_and_another_is_named(tmp_path):
    holder = KeyFile(tmp_path)
    raw = base64.b64decode(text := holder.key.read_text().strip())
    with opened(holder.config) as vault:
        protected = vault.protect(KEY)
        for form in (f"\ufeff{text}\r\n", f" {raw.hex()}", raw.hex().upper()):
            holder.key.write_bytes(form.encode())
            assert vault.release(*protected) == KEY
        holder.key.write_text(os.urandom(32).hex())
        with pytest.raises(KeyLost, match=r"vault\.key is not the one"):
            vault.release(*protected)


def test_nodes_share_a_vault_by_postgresql_and_a_key_file_alone(deploy):
    site = deploy("keyfile-postgres", nodes=2).start()
    alice = site.enrol()
    rotation.rotate(site.server)
    invite = site.invite(scheme="quantum")
    site.nodes[0].kill()
    alice.rekey()
    agree(alice, site.enrol())
    site.agree_with_server(site.use(invite))
    assert not list(site.scratch.rglob("vault.json"))


def test_transit_survives_a_new_token_its_own_rotation_and_a_restart(transit, tmp_path):
    token, old = tmp_path / "token", transit.new_token()
    token.write_text(old)
    with opened(write_kms(tmp_path / "kms.toml", **transit.settings, token_file=token)) as vault:
        handle, protected = vault.protect(KEY)
        transit.ask("POST", "auth/token/revoke", token=old)
        with pytest.raises(VaultUnavailable, match="token has not expired") as failure:
            vault.destroy(handle)
        assert old not in str(failure.value)
        token.write_text(transit.new_token())
        transit.ask("POST", f"transit/keys/{handle.split(':')[1]}/rotate")
        transit.kill()
        try:
            with pytest.raises(VaultUnavailable, match="out of reach"):
                vault.release(handle, protected)
        finally:
            transit.start()
        assert vault.release(handle, protected) == KEY


@pytest.mark.parametrize("renewable", [True, False])
def test_an_idle_server_renews_its_token(deploy, transit, tmp_path, renewable):
    wanted = {"policies": ["ska"], "no_default_policy": True, "renewable": renewable}
    file = tmp_path / "token"
    file.write_text(transit.new_token())
    site = deploy(kms=write_kms(tmp_path / "kms.toml", **transit.settings, token_file=file))
    upkeep = Upkeep(site.directory)
    upkeep.run()
    token = transit.ask("POST", "auth/token/create", **wanted, period="1h")["auth"]["client_token"]
    file.write_text(token)
    upkeep.run()
    held = transit.ask("POST", "auth/token/lookup", token=token)["data"]
    assert ("last_renewal_time" in held) == renewable


def test_a_token_is_renewed_again_after_a_third_of_its_life(transit, tmp_path, monkeypatch):
    made = transit.ask("POST", "auth/token/create", policies=["ska"], period="30m")
    (file := tmp_path / "token").write_text(made["auth"]["client_token"])
    clock, renewals = SimpleNamespace(monotonic=lambda: now), []
    monkeypatch.setattr(transit_engine, "time", clock)
    with opened(write_kms(tmp_path / "kms.toml", **transit.settings, token_file=file)) as vault:
        renew = vault._transit.renew_token
        vault._transit.renew_token = lambda: renewals.append(now) or renew()
        for now in range(0, 1500, 100):  # noqa: B007
            vault.stay_signed_in()
    assert renewals == [0, 600, 1200]


def test_the_shipped_policy_makes_no_key_exportable(transit):
    with opened(transit.config) as vault:
        name = vault.protect(KEY)[0].split(":")[1]
        with pytest.raises(VaultUnavailable, match="403"):
            vault._wrapper._call("POST", f"keys/{name}/config", exportable=True)


def test_init_names_what_is_wrong_with_transit(transit, tmp_path):
    settings = transit.settings | {"token_file": transit.token_file}
    assert "`mount`" in init_fails(tmp_path, **settings, mount="other")
    closed = f"http://127.0.0.1:{free_port()}"
    assert "check that it is running" in init_fails(tmp_path, **settings | {"url": closed})
    plain = transit.url.replace("https", "http")
    assert "check `url`" in init_fails(tmp_path, **settings | {"url": plain})


def test_init_names_what_is_wrong_with_a_token(pkcs11, tmp_path):
    settings = pkcs11.settings | {"pin_file": pkcs11.pin_file}
    assert "check `token`" in init_fails(tmp_path, **settings | {"token": "other"})
    assert "No such file" in init_fails(tmp_path, **settings | {"module": "missing.so"})


def test_a_wrong_pin_is_sent_once_and_can_be_corrected(pkcs11, tmp_path, monkeypatch):
    module, pin, loads = pytest.importorskip("pkcs11"), tmp_path / "pin", []
    load = module.lib
    monkeypatch.setattr(module, "lib", lambda path: loads.append(path) or load(path))
    pin.write_text("hunter2")
    with opened(write_kms(tmp_path / "kms.toml", **pkcs11.settings, pin_file=pin)) as vault:
        for _ in range(3):
            with pytest.raises(VaultUnavailable, match="refuses the PIN"):
                vault.protect(KEY)
        assert len(loads) == 1
        pin.write_text(f"\ufeff{pkcs11.pin}\r\n")
        assert vault.release(*vault.protect(KEY)) == KEY


def test_a_tokens_keys_cannot_be_read_and_one_that_is_away_erases_nothing(pkcs11):
    module = pytest.importorskip("pkcs11")
    with opened(pkcs11.config) as vault:
        handle, protected = vault.protect(KEY)
        with pkcs11.away(), pytest.raises(VaultUnavailable):
            vault.destroy(handle)
        assert vault.release(handle, protected) == KEY
        key = vault._wrapper._run(lambda session: session.get_key(label=handle.split(":")[1]))
        assert not key[module.Attribute.EXTRACTABLE]
        with pytest.raises(module.AttributeSensitive):
            key[module.Attribute.VALUE]


def test_a_module_that_hangs_is_given_up_on_and_used_again_later(pkcs11, tmp_path):
    settings, gate = pkcs11.settings | {"pin_file": pkcs11.pin_file}, threading.Event()
    with opened(write_kms(tmp_path / "kms.toml", **settings, timeout=0.2)) as vault:
        try:
            for use in (
                lambda: vault._wrapper._run(lambda _: gate.wait()),
                lambda: vault.protect(KEY),
            ):
                with pytest.raises(VaultUnavailable, match=r"did not answer in 0\.2 s"):
                    use()
        finally:
            gate.set()
    with opened(pkcs11.config) as vault:
        assert vault.release(*vault.protect(KEY)) == KEY


def test_no_login_is_tried_that_could_lock_the_token(pkcs11, tmp_path, monkeypatch):
    """SoftHSM never locks, so this token is a mock."""
    module = pytest.importorskip("pkcs11")
    token = SimpleNamespace(flags=module.TokenFlag.USER_PIN_FINAL_TRY)
    library = SimpleNamespace(get_token=lambda **_: token, finalize=lambda: None)
    monkeypatch.setattr(module, "lib", lambda _: library)
    settings = pkcs11.settings | {"token": "other", "pin_file": pkcs11.pin_file}
    with (
        opened(write_kms(tmp_path / "kms.toml", **settings)) as vault,
        pytest.raises(VaultUnavailable, match="one more wrong PIN"),
    ):
        vault.protect(KEY)
