"""What is particular to Cosmian KMS: where keys live, and every way in which it can fail."""

import base64
import os
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest
from msgspec.structs import replace

from ska.errors import ConfigError, Unavailable
from ska.protocol.crypto.secret import Secret
from ska.server import Server
from ska.server.vault import VaultUnavailable, kmip, kms_config
from ska.server.vault.cosmian import CosmianVault
from ska.server.vault.kmip import enum, field, operation, structure
from tests.components.relay import Relay
from tests.components.support import home_of, name_in
from tests.harness import agree
from tests.harness.commands import ska
from tests.harness.services import COSMIAN, ROOT, Cosmian, wait_for

RETRYABLE = r"cannot (reach|use) its vault.*try again"


@pytest.fixture
def own_kms(tmp_path):
    with Cosmian(tmp_path / "kms") as running:
        yield running


def ask(kms, name, *payload, owner=True):
    settings = kms_config.load(kms.config)
    with closing(kmip.Client(settings.as_owner() if owner else settings)) as client:
        return client.batch([operation(name, *payload)])[0]


def create_exportable_key(kms, name):
    kind = enum("ObjectType", "SymmetricKey")
    attributes = (
        kmip.typed("ActivationDate", "DateTime", "2020-01-01T00:00:00Z"),
        enum("CryptographicAlgorithm", "AES"),
        field("CryptographicLength", 256),
        field("CryptographicUsageMask", 0x3C),
        field("UniqueIdentifier", name),
    )
    ask(kms, "Create", kind, structure("Attributes", kind, *attributes)).check()
    got = ask(kms, "Get", field("UniqueIdentifier", name), enum("KeyWrapType", "NotWrapped"))
    return got.bytes("SymmetricKey", "KeyBlock", "KeyValue", "KeyMaterial")


def handles(server):
    with server.directory.store.database.reading() as cursor:
        rows = cursor.query("SELECT handle FROM wrap_keys UNION SELECT handle FROM storage_keys")
    return [server.directory.release_keystone().handle, *(handle for (handle,) in rows)]


def stored_objects(kms):
    [file] = kms.directory.glob("data/sqlite/*.db")
    with closing(sqlite3.connect(file)) as database:
        return dict(database.execute("SELECT id, object FROM objects"))


def assert_retryable(site, invite):
    with pytest.raises(Unavailable, match=RETRYABLE):
        site.use(invite, home_of(invite))
    assert (name_in(invite), "invited") in site.statuses()


def test_it_listens_on_loopback_only_and_wants_a_certificate(kms, tmp_path):
    (token := tmp_path / "token").write_text("none")
    sockets = psutil.Process(kms.process.pid).net_connections()
    listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening == {("127.0.0.1", kms.port)}
    anonymous = replace(
        kms_config.load(kms.config),
        certificate=None,
        key=None,
        owner_certificate=None,
        owner_key=None,
        token_file=token,
    )
    with pytest.raises(VaultUnavailable, match="certificate"):
        CosmianVault(anonymous).unwrap([])


@pytest.mark.parametrize("softhsm", [False, True])
def test_no_key_can_be_exported(tmp_path, softhsm):
    with (
        Cosmian(tmp_path / "kms", softhsm=softhsm) as kms,
        Server.init(tmp_path / "server", "https://localhost:8443", kms=kms.config) as server,
    ):
        assert not (server.path / "vault.json").exists()
        create_exportable_key(kms, "thief")
        create_exportable_key(kms, "control")
        under_our_key = structure(
            "KeyWrappingSpecification",
            enum("WrappingMethod", "Encrypt"),
            structure("EncryptionKeyInformation", field("UniqueIdentifier", "thief")),
        )

        def exports(handle, owner=True):
            key, plain = field("UniqueIdentifier", handle), enum("KeyWrapType", "NotWrapped")
            ways = (), (plain,), (plain, under_our_key)
            tries = ((verb, key, *way) for verb in ("Get", "Export") for way in ways)
            return [ask(kms, *each, owner=owner).reason for each in tries]

        def loosen(handle, owner):
            key = field("UniqueIdentifier", handle)
            for verb in ("SetAttribute", "ModifyAttribute", "AddAttribute"):
                for new in (field("Sensitive", False), field("Extractable", True)):
                    ask(kms, verb, key, structure("NewAttribute", new), owner=owner)

        assert exports("control") == [None] * 6
        assert len(handles(server)) == 4
        imported = server.directory.vault.import_wrap_key("ML-KEM-768", Secret(os.urandom(64)))
        for handle in (imported, *handles(server)):
            loosen(handle, owner=False)
            assert None not in exports(handle, owner=False)
            assert exports(handle) == ["Not_Extractable"] * 6
        # This is why the serving user must not be the owner.
        loosen(handle, owner=True)
        assert None in exports(handle)


def test_serving_and_destroying_need_no_owner_but_making_keys_does(own_kms, serve):
    site = serve(kms=own_kms.config)
    (own_kms.directory / "owner.key").unlink()
    site.nodes[0].stop()
    site.nodes[0].start()
    site.agree_with_server(site.enrol())
    with pytest.raises(VaultUnavailable, match=r"owner\.key"):
        site.directory.vault.create_wrap_key("X25519")
    for handle in handles(site.server):
        site.directory.vault.destroy(handle)
    assert stored_objects(own_kms) == {}


def test_an_enrolment_is_one_request_on_a_kept_connection(kms, serve, tmp_path):
    with Relay(kms, tmp_path) as relay:
        site = serve(kms=relay.config)
        invites = [site.invite() for _ in range(4)]
        site.use(invites.pop())
        relay.batches, relay.connections = [], 0
        alice, bob, _ = map(site.use, invites)
        agree(alice, bob)
        assert relay.batches == [["Decrypt"] * 4 + ["RNGRetrieve"]] * 3
        assert relay.connections == 0


def test_failed_items_and_bad_answers_are_retryable(kms, serve, tmp_path):
    def spoil(position):
        def edit(items):
            if len(items) == 5:
                first = items[position]["value"][1]["value"][0]
                first["value"] = "no-such-key" if position < 4 else 10**6

        return edit

    with Relay(kms, tmp_path) as relay:
        site = serve(kms=relay.config)
        site.enrol()
        invite = site.invite()
        for position in (0, 3, 4):
            relay.spoil = spoil(position)
            assert_retryable(site, invite)
        relay.spoil = None
        for relay.answer in [(500, b""), (429, b""), (200, b"<html>"), (200, b'{"value": []}')]:
            assert_retryable(site, invite)
        relay.answer = None
        site.agree_with_server(site.use(invite, home_of(invite)))


def test_while_it_is_down_calls_and_links_go_on(own_kms, serve):
    site = serve(kms=own_kms.config)
    alice, bob, invite = site.enrol(), site.enrol(), site.invite()
    own_kms.kill()
    assert_retryable(site, invite)
    with pytest.raises(Unavailable, match=RETRYABLE):
        alice.rekey()
    agree(alice, bob)
    assert ska("devices", "--dir", site.path).returncode == 0
    assert "is out of reach" in site.nodes[0].log.read_text()
    own_kms.start()
    agree(site.use(invite, home_of(invite)), alice)
    alice.rekey()


def test_a_restart_between_requests_goes_unnoticed(own_kms):
    with closing(CosmianVault(kms_config.load(own_kms.config))) as vault:
        key = Secret(os.urandom(32))
        protected = vault.protect(key)
        own_kms.restart()
        assert vault.release(*protected) == key


def with_timeout(kms, seconds):
    file = kms.directory / "timeout.toml"
    file.write_text(f"{kms.config.read_text()}timeout = {seconds}\n")
    return file


def test_while_enrolments_wait_for_it_calls_and_links_go_on(own_kms, serve):
    def waiting():
        workers = psutil.Process(site.nodes[0].pid).children(recursive=True)
        sockets = [each for worker in workers for each in worker.net_connections()]
        return sum(each.raddr == ("127.0.0.1", own_kms.port) for each in sockets)

    site = serve(kms=with_timeout(own_kms, 60))
    alice, bob = site.enrol(), site.enrol()
    invites = [site.invite() for _ in range(8)]
    with ThreadPoolExecutor(len(invites)) as pool:
        with own_kms.frozen():
            enrolments = [pool.submit(site.use, invite) for invite in invites]
            wait_for(lambda: waiting() >= 4, "enrolments to take every thread that they may")
            agree(alice, bob)
            assert not any(enrolment.done() for enrolment in enrolments)
        for enrolment in enrolments:
            site.agree_with_server(enrolment.result())
    assert "did not answer" not in site.nodes[0].log.read_text()


def test_too_slow_is_retryable_and_its_late_answers_are_never_used(own_kms, serve):
    site = serve(kms=with_timeout(own_kms, 1.5))
    site.enrol()
    late, other = site.invite(), site.invite()
    with own_kms.frozen():
        assert_retryable(site, late)
    assert "did not answer in 1.5 s" in site.nodes[0].log.read_text()
    agree(site.use(other, home_of(other)), site.use(late, home_of(late)))


@contextmanager
def replaced_certificate(kms, subject, *signer):
    files = [kms.directory / name for name in ("client.pem", "client.key")]
    saved = [file.read_bytes() for file in files]
    new = ["-newkey", "ed25519", "-nodes", "-out", files[0], "-keyout", files[1], "-subj", subject]
    command = ["openssl", "req", "-x509", "-config", os.devnull, *new, *signer]
    subprocess.run(command, check=True, capture_output=True, cwd=kms.directory)
    yield
    for file, data in zip(files, saved, strict=True):
        file.write_bytes(data)


@pytest.mark.parametrize(
    ("subject", "signer"),
    [("/CN=ska", []), ("/CN=someone-else", ["-CA", "ca.pem", "-CAkey", "ca.key"])],
    ids=["unknown CA", "other user"],
)
def test_being_refused_is_retryable_and_ends_with_the_right_certificate(
    own_kms, serve, subject, signer
):
    site = serve(kms=own_kms.config)
    site.enrol()
    invite = site.invite()
    own_kms.stop()
    assert_retryable(site, invite)  # Credentials are read again after a failure.
    own_kms.start()
    with replaced_certificate(own_kms, subject, *signer):
        assert_retryable(site, invite)
    site.agree_with_server(site.use(invite, home_of(invite)))


def test_another_user_cannot_take_a_key_for_destroyed(own_kms):
    with closing(CosmianVault(kms_config.load(own_kms.config))) as vault:
        handle, _ = vault.create_wrap_key("X25519")
    with (
        replaced_certificate(own_kms, "/CN=someone-else", "-CA", "ca.pem", "-CAkey", "ca.key"),
        closing(CosmianVault(kms_config.load(own_kms.config))) as vault,
        pytest.raises(VaultUnavailable),
    ):
        vault.destroy(handle)


class TokenKms(Cosmian):
    """The same KMS, run as a user might: an API token in place of client certificates."""

    def spawn(self, **streams):
        lines = (self.directory / "kms.toml").read_text().splitlines(keepends=True)
        text = "".join(line for line in lines if not line.startswith("clients_ca"))
        own = self.directory / "own.toml"
        own.write_text(text.replace("[http]", '[http]\napi_token_id = "token"'))
        return subprocess.Popen([COSMIAN, "-c", own], **streams)


def test_an_api_token_signs_in_and_can_be_replaced_while_serving(own_kms, serve, tmp_path):
    token = base64.b64encode(create_exportable_key(own_kms, "token")).decode()
    own_kms.stop()
    config, token_file = tmp_path / "token.toml", tmp_path / "kms.token"
    config.write_text(f'url = "{own_kms.url}"\nca = "kms/ca.pem"\ntoken_file = "kms.token"\n')
    token_file.write_text(token + "\n")
    with TokenKms(own_kms.directory, own_kms.port) as kms:
        site = serve(kms=config)
        site.agree_with_server(site.enrol())
        invite = site.invite()
        token_file.write_text("wrong")
        kms.stop()
        assert_retryable(site, invite)
        kms.start()
        assert_retryable(site, invite)
        token_file.write_text(token)
        site.agree_with_server(site.use(invite, home_of(invite)))
    log = site.nodes[0].log.read_text()
    assert "refuses us" in log
    assert token not in log


def test_a_scheme_that_it_cannot_hold_is_refused_at_configuration_time(kms, tmp_path):
    with Server.init(tmp_path, "https://localhost:8443", kms=kms.config) as server:
        before = handles(server)
        with pytest.raises(ConfigError, match=r"cannot hold FrodoKEM.*another vault"):
            server.invite("alice", tmp_path / "invite", scheme="diverse")
        assert (handles(server), server.devices()) == (before, [])
    settings = tmp_path / "ska.toml"
    original = settings.read_text()
    own = 'shares = ["X25519", "BIKE-L3"], kems = ["X25519"], signatures = ["Ed25519"]'
    for line in (f"schemes.own = {{{own}}}", 'default_scheme = "diverse"'):
        settings.write_text(f"{line}\n{original}")
        with pytest.raises(ConfigError, match="cannot hold"):
            Server.open(tmp_path)
    assert not (tmp_path / "vault.json").exists()


def test_it_holds_ml_kem_512_for_devices_with_liboqs(oqs, kms, serve):
    own = 'shares = ["ML-KEM-512", "X25519"], kems = ["Kyber768"], signatures = ["ML-DSA-65"]'
    site = serve(kms=kms.config, tables=f"[schemes]\nsmall = {{{own}}}")
    site.agree_with_server(site.enrol(scheme="small"))


def test_with_softhsm_its_database_is_useless_without_the_token(serve, tmp_path):
    with Cosmian(tmp_path / "kms", softhsm=True, rsa=True) as kms:
        site = serve(kms=kms.config)
        kms.restart()  # Empties its cache of unwrapped keys.
        site.agree_with_server(site.enrol())
        stored = stored_objects(kms)
        for handle in handles(site.server):
            assert "KeyWrappingData" in stored[handle]
            assert "::ska-kek" in stored[handle]

        invite, tokens = site.invite(), kms.directory / "softhsm/tokens"
        kms.stop()
        shutil.copytree(tokens, tmp_path / "tokens")
        for key in tokens.glob("*/*-*.object"):
            key.unlink()
        kms.start()
        assert_retryable(site, invite)
        kms.stop()
        shutil.copytree(tmp_path / "tokens", tokens, dirs_exist_ok=True)
        kms.start()
        site.agree_with_server(site.use(invite, home_of(invite)))


def test_the_start_script_refuses_what_would_not_work(kms, tmp_path):
    for options, status, words in [
        (["--dir", tmp_path, "--port", str(kms.port)], 1, "is in use"),
        (["--dir", tmp_path, "--port", "70000"], 2, "1 to 65535"),
        (["--dir"], 2, "needs a value"),
    ]:
        command = [ROOT / "kms-config/start.sh", *options]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, words in result.stderr) == (status, True)
    assert list(tmp_path.iterdir()) == []
