"""Keys in PEM, DER, OpenSSH and JWK form are scored by their material, or not at all."""

import base64
import datetime
import json
import subprocess

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as ser
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, mldsa, mlkem, rsa, x25519

from entropy.decode import decode
from entropy.report import score
from entropy.sample import InputError
from tests.entropy.support import DATA, named, seeded, seeded_keys
from tests.entropy.test_decode import armour, url

OPENSSL = json.loads((DATA / "openssl.json").read_text())["keys"]
PEM, DER = ser.Encoding.PEM, ser.Encoding.DER
KEYS = seeded_keys(100)
ED25519 = [ed25519.Ed25519PrivateKey.from_private_bytes(key) for key in KEYS]
RSA = rsa.generate_private_key(65537, 2048)
PRIMES = RSA.private_numbers().p.to_bytes(128) + RSA.private_numbers().q.to_bytes(128)
MODULUS = RSA.public_key().public_numbers().n.to_bytes(256)


def private(key, encoding=PEM, format=ser.PrivateFormat.PKCS8, password=None):
    lock = ser.BestAvailableEncryption(password) if password else ser.NoEncryption()
    return key.private_bytes(encoding, format, lock)


def public(key, encoding=PEM, format=ser.PublicFormat.SubjectPublicKeyInfo):
    return key.public_key().public_bytes(encoding, format)


def ssh_line(key):
    return public(key, ser.Encoding.OpenSSH, ser.PublicFormat.OpenSSH)


def certificate(encoding):
    name, day = x509.Name([]), datetime.datetime(2027, 1, 1)
    builder = x509.CertificateBuilder(name, name, RSA.public_key(), 1, day, day)
    return builder.sign(RSA, hashes.SHA256()).public_bytes(encoding)


@pytest.mark.parametrize(
    "write",
    [
        private,
        lambda key: private(key, DER),
        lambda key: base64.b64encode(private(key, DER)) + b"\n",
        lambda key: b"alice," + private(key, DER).hex().encode() + b"\n",
        lambda key: private(key, PEM, ser.PrivateFormat.OpenSSH),
        lambda key: json.dumps({"kty": "OKP", "d": url(key.private_bytes_raw())}).encode(),
    ],
)
def test_only_the_material_of_private_keys_is_scored(write):
    sample = decode(b"".join(map(write, ED25519)))
    assert (sample.data, sample.key_sizes) == (b"".join(KEYS), 32)


RSA_FILES = {
    "PKCS #8": (private(RSA), PRIMES),
    "PKCS #8 in DER": (private(RSA, DER), PRIMES),
    "PKCS #1 in DER": (private(RSA, DER, ser.PrivateFormat.TraditionalOpenSSL), PRIMES),
    "OpenSSH": (private(RSA, PEM, ser.PrivateFormat.OpenSSH), PRIMES),
    "JWK": (
        json.dumps({"kty": "RSA", "p": url(PRIMES[:128]), "q": url(PRIMES[128:])}).encode(),
        PRIMES,
    ),
    "public": (public(RSA), MODULUS),
    "public in DER": (public(RSA, DER), MODULUS),
    "public PKCS #1 in DER": (public(RSA, DER, ser.PublicFormat.PKCS1), MODULUS),
    "authorized_keys": (b'no-pty,from="a b" ' + ssh_line(RSA) + b" me@host\n", MODULUS),
    "public JWK": (json.dumps({"kty": "RSA", "n": url(MODULUS), "e": "AQAB"}).encode(), MODULUS),
    "certificate": (certificate(PEM), MODULUS),
    "certificate in DER": (certificate(DER), MODULUS),
    "key and certificate": (private(RSA) + certificate(PEM), PRIMES + MODULUS),
}


@pytest.mark.parametrize("name", RSA_FILES)
def test_rsa_is_scored_by_its_primes_or_modulus(name):
    content, material = RSA_FILES[name]
    sample = decode(content)
    assert sample.data == material
    assert score(sample, budget=1e-9).verdict == "inconclusive"


@pytest.mark.parametrize("name", OPENSSL)
def test_post_quantum_keys_from_openssl_show_no_fault(name):
    pem = OPENSSL[name]
    sample = decode(pem.encode())
    assert score(sample).verdict == "inconclusive"
    assert decode(base64.b64decode("".join(pem.splitlines()[1:-1]))).data == sample.data
    assert score(decode(2 * pem.encode())).verdict == "fail"
    if "seed" in name or "SLH-DSA-SHA2-128s private" in name:
        assert sample.data[:48] == seeded(len(sample.data))[:48]


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa"])
def test_the_files_of_ssh_keygen_are_read(kind, tmp_path):
    path = tmp_path / "id"
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", path], check=True)
    exported = subprocess.check_output(["ssh-keygen", "-e", "-f", path])
    secret, shown = decode(path.read_bytes()), decode(path.with_suffix(".pub").read_bytes())
    assert (len(secret.data), len(shown.data)) == (32, 32)
    assert decode(exported).data == shown.data != secret.data


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (x25519.X25519PrivateKey.from_private_bytes, 32),
        (ed448.Ed448PrivateKey.from_private_bytes, 57),
        (mlkem.MLKEM768PrivateKey.from_seed_bytes, 64),
        (mldsa.MLDSA44PrivateKey.from_seed_bytes, 32),
        (lambda seed: ec.derive_private_key(int.from_bytes(seed) >> 7, ec.SECP521R1()), 66),
    ],
)
def test_sound_public_keys_pass_in_spite_of_their_structure(make, size):
    pems = [public(make(seed)) for seed in seeded_keys(120, size)]
    assert score(decode(b"".join(pems))).verdict == "pass"
    found = score(decode(b"".join(pems + pems[1:2])))
    lines = pems[0].count(b"\n")
    places = named(found.checks["keys"], "Duplicate keys").places
    assert found.verdict == "fail"
    assert [(at.key, at.line) for at in places] == [(2, lines + 1), (121, 120 * lines + 1)]


def test_a_stuck_bit_beside_the_fixed_ones_fails():
    keys = [x25519.X25519PrivateKey.from_private_bytes(k[:31] + bytes([k[31] | 1])) for k in KEYS]
    assert score(decode(b"".join(map(private, keys)))).to_json()["failed"] == ["Bit positions"]


UNKNOWN = bytes.fromhex("302e020100300506032b657f04220420") + KEYS[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (UNKNOWN, "item 1 holds no key.*no verdict"),
        (armour(UNKNOWN, "PRIVATE KEY").encode(), "line 1 holds no key.*no verdict"),
        (armour(UNKNOWN, "ANYTHING").encode(), "no verdict"),
        (armour(KEYS[0], "PGP PUBLIC KEY BLOCK").encode(), "OpenPGP.*no verdict"),
        (b'{"kty": "new", "k": "AAAA"}', "no verdict"),
        (private(RSA, DER, password=b"x"), "is encrypted"),
        (private(RSA, password=b"x"), "is encrypted"),
        (private(RSA, DER)[:-9], "byte 0 does not start a whole DER key"),
        (private(RSA, DER) + KEYS[0], "does not start a whole DER key"),
        (ssh_line(RSA)[:-8], "line 1 holds no key"),
    ],
    ids=range(10),
)
def test_what_cannot_be_taken_apart_gets_no_verdict(content, cause):
    with pytest.raises(InputError, match=cause):
        decode(content)


def test_random_bytes_that_start_like_der_are_raw():
    for key in seeded_keys(3000, 29):
        assert decode(b"\x30\x1e\x02" + key).format == "raw"
