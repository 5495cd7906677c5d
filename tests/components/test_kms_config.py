"""The --kms file. These need no KMS."""

import socket
import ssl
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives import serialization

from ska.common.pki import CertificateAuthority
from ska.errors import ConfigError
from ska.server.vault import kms_config
from tests.harness.commands import ska
from tests.harness.services import ROOT, free_port

URL = 'url = "https://localhost:9998"\n'


@pytest.fixture
def file(tmp_path):
    authority = CertificateAuthority.create("test")
    (tmp_path / "ca.pem").write_bytes(authority.certificate)
    (tmp_path / "both.pem").write_bytes(authority.credential("ska").reveal())
    (tmp_path / "other.key").write_bytes(authority.key.reveal())
    key = serialization.load_pem_private_key(authority.key.reveal(), None)
    locked = serialization.BestAvailableEncryption(b"password")
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (tmp_path / "locked.key").write_bytes(key.private_bytes(*pem, locked))
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfc2VjcmV0\r\n")
    (tmp_path / "two").write_text("hunter2\nhunter2\n")
    return tmp_path / "kms.toml"


def test_paths_start_from_the_file_or_home_and_windows_endings_do_no_harm(file, monkeypatch):
    monkeypatch.setenv("HOME", str(file.parent))
    text = URL + 'ca = "~/ca.pem"\ncertificate = "both.pem"\ntoken_file = "token"\n'
    file.write_text(text, "utf-8-sig", newline="\r\n")
    settings = kms_config.load(file)
    assert (settings.address, settings.ca) == (("localhost", 9998), file.with_name("ca.pem"))
    assert settings.token().reveal() == b"c2VjcmV0"


def test_a_ca_from_a_plain_openssl_command_is_trusted_for_its_own_hosts(file):
    """It states no key usage, which Python refuses by default and 0.1 did not."""

    def make(name, *options):
        request = f"req -x509 -config /dev/null -newkey ed25519 -nodes -subj /CN={name}"
        command = f"openssl {request} -keyout {name}.key -out {name}.pem".split()
        subprocess.run([*command, *options], cwd=file.parent, check=True, capture_output=True)

    def shake_hands(ca, host):
        file.write_text(URL + f'ca = "{ca}"\ntoken_file = "token"\n')
        near, far = socket.socketpair()
        serving = kms.wrap_socket(far, server_side=True, do_handshake_on_connect=False)
        with serving, ThreadPoolExecutor() as pool:
            pool.submit(serving.do_handshake)
            with kms_config.load(file).tls().wrap_socket(near, server_hostname=host) as connection:
                return connection.version()

    make("own", "-addext", "basicConstraints=critical,CA:TRUE")
    make("kms", "-CA", "own.pem", "-CAkey", "own.key", "-addext", "subjectAltName=DNS:localhost")
    kms = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    kms.load_cert_chain(file.with_name("kms.pem"), file.with_name("kms.key"))
    assert shake_hands("own.pem", "localhost") == "TLSv1.3"
    for wrong in (("own.pem", "example.org"), ("ca.pem", "localhost")):
        with pytest.raises(ssl.SSLCertVerificationError):
            shake_hands(*wrong)


def test_the_shipped_file_shows_every_setting_with_its_default():
    text = (ROOT / "kms-config/client.toml").read_text()
    shown = tomllib.loads(
        text.replace("# token_file", "token_file").replace("# timeout", "timeout")
    )
    assert shown.keys() == set(kms_config.CosmianConfig.__struct_fields__)
    defaults = kms_config.CosmianConfig(url=shown["url"], token_file=ROOT)
    assert (shown["format"], shown["timeout"]) == (defaults.format, defaults.timeout)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "add url"),
        ("format = 2\n" + URL, "update SKA"),
        (URL, "no way to sign in"),
        (URL + 'key = "other.key"\ntoken_file = "token"', "no way to sign in"),
        (URL + 'token_file = "token"\nowner_certificate = "both.pem"', "an owner needs"),
        (URL + 'token = "hunter2"', "token_file"),
        ("[http]\nport = 9998", "'http' is not a setting; the settings are"),
        ('url = "http://localhost:9998"\ntoken_file = "token"', "https://HOST:PORT"),
        ('url = "https://ska:hunter2@localhost"\ntoken_file = "token"', "https://HOST:PORT"),
        (URL + "token_file = 7", "text in quotes"),
        (URL + 'token_file = "a\\u0000"', "text in quotes"),
        (URL + 'token_file = "missing"', "No such file"),
        (URL + 'token_file = "two"', "one API token"),
        (URL + 'token_file = "token"\ntimeout = "5"', "number of seconds"),
        (URL + 'token_file = "token"\ntimeout = nan', "number of seconds"),
        (URL + 'token_file = "token"\nca = "two"', "PEM"),
        (URL + 'certificate = "both.pem"\nkey = "other.key"', "belong together"),
        (URL + 'certificate = "ca.pem"\nkey = "locked.key"', "is encrypted"),
    ],
)
def test_each_mistake_is_named(file, text, words):
    file.write_text(text)
    with pytest.raises(ConfigError, match=words) as failure:
        kms_config.load(file)
    assert str(file) in str(failure.value)
    assert "hunter2" not in str(failure.value)


def test_init_without_a_running_kms_says_so_and_leaves_nothing(file, tmp_path):
    file.write_text(f'url = "https://127.0.0.1:{free_port()}"\ntoken_file = "token"')
    folder = tmp_path / "server"
    result = ska("init", "--dir", folder, "--url", "https://localhost:8443", "--kms", file)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "check that it is running" in result.stderr
    assert list(folder.iterdir()) == []
