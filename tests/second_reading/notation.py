"""protocol.md: Notation and Algorithms."""

import hashlib
import hmac
import os
import re

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric import ed25519, mldsa, mlkem, x25519
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA512
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand


class Failure(Exception):
    """Its one argument is a failure of vectors.md, or a reason."""


def need(condition, failure="malformed"):
    if not condition:
        raise Failure(failure)


def join(*fields):
    """A list. Integers are u64, booleans are flags, and Python's lists nest."""
    encoded = map(encode, fields)
    return b"".join(len(field).to_bytes(4) + field for field in encoded)


def encode(value):
    match value:
        case bool():
            return bytes([value])
        case int():
            return value.to_bytes(8)
        case str():
            return value.encode("ascii")
        case list() | tuple():
            return join(*value)
    return value


def split(data, *readers):
    """The fields of a list: one for each reader, or with no readers, any number as bytes."""
    fields = []
    while data:
        end = 4 + int.from_bytes(data[:4])
        need(end <= len(data))
        fields.append(data[4:end])
        data = data[end:]
    if not readers:
        return fields
    need(len(fields) == len(readers))
    return [read(field) for read, field in zip(readers, fields, strict=True)]


def listed(*readers):
    return lambda data: split(data, *readers)


def many(read):
    return lambda data: [read(field) for field in split(data)]


def optional(read):
    return lambda data: split(data, read)[0] if data else None


def sized(*sizes):
    def read(data):
        need(len(data) in sizes)
        return data

    return read


def u64(data):
    need(len(data) == 8 and data[0] < 0x80)
    return int.from_bytes(data)


def flag(data):
    need(data in (b"\0", b"\1"))
    return data == b"\1"


def text(data):
    need(re.fullmatch(rb"[ -~]*", data))
    return data.decode()


def name(data):
    need(re.fullmatch(rb"[a-z0-9][a-z0-9._-]{0,62}", data))
    return data.decode()


def digest(label, *fields):
    return hashlib.sha512(join(label, *fields)).digest()[:32]


def combine(label, context, *secrets):
    return HKDF(SHA512(), 32, encode(label), encode(label)).derive(join(context, *secrets))


def derive(key, label, *fields, size=32):
    return HKDFExpand(SHA512(), size, join(label, *fields)).derive(key)


def mac(key, *fields):
    return hmac.digest(key, join("ska/v1 mac", *fields), "sha512")[:32]


def check_tag(tag, expected, failure="authentication"):
    need(hmac.compare_digest(tag, expected), failure)


def encrypt(key, plain, ad):
    return AESGCM(key).encrypt(bytes(12), plain, ad)


def seal(key, label, plain, ad):
    salt = os.urandom(32)
    return salt + encrypt(derive(key, label, salt), plain, ad)


def unseal(key, label, sealed, ad):
    try:
        return AESGCM(derive(key, label, sealed[:32])).decrypt(bytes(12), sealed[32:], ad)
    except InvalidTag:
        raise Failure("authentication") from None


# For each: the size of a private key, and the readers of a private and of a public key.
ALGORITHMS = {
    "X25519": (32, x25519.X25519PrivateKey.from_private_bytes, x25519.X25519PublicKey),
    "Ed25519": (32, ed25519.Ed25519PrivateKey.from_private_bytes, ed25519.Ed25519PublicKey),
    "ML-KEM-768": (64, mlkem.MLKEM768PrivateKey.from_seed_bytes, mlkem.MLKEM768PublicKey),
    "ML-DSA-65": (32, mldsa.MLDSA65PrivateKey.from_seed_bytes, mldsa.MLDSA65PublicKey),
}


def generate(algorithms):
    return [os.urandom(ALGORITHMS[algorithm][0]) for algorithm in algorithms]


def private_key(algorithm, seed):
    return ALGORITHMS[algorithm][1](seed)


def public_key(algorithm, data):
    try:
        return ALGORITHMS[algorithm][2].from_public_bytes(data)
    except ValueError:
        raise Failure("malformed") from None


def each(function, algorithms, *columns):
    need(all(len(column) == len(algorithms) for column in columns))
    return list(map(function, algorithms, *columns, strict=True))


def public(algorithm, seed):
    return private_key(algorithm, seed).public_key().public_bytes_raw()


def encapsulate(kem, key):
    """The secret and the ciphertext."""
    if kem != "X25519":
        return public_key(kem, key).encapsulate()
    [seed] = generate([kem])
    return decapsulate(kem, seed, key), public(kem, seed)


def decapsulate(kem, seed, ciphertext):
    key = private_key(kem, seed)
    try:
        if kem == "X25519":
            return key.exchange(public_key(kem, ciphertext))
        return key.decapsulate(ciphertext)
    except ValueError:
        raise Failure("malformed") from None


def sign(algorithms, seeds, label, body):
    keys = each(private_key, algorithms, seeds)
    return join(body, [key.sign(join(label, body)) for key in keys])


def verify(algorithms, keys, label, signed):
    """The body of `Signed(label, body)`."""
    body, signatures = split(signed, bytes, split)
    need(len(signatures) == len(algorithms))
    try:
        for key, signature in zip(each(public_key, algorithms, keys), signatures, strict=True):
            key.verify(signature, join(label, body))
    except InvalidSignature:
        raise Failure("authentication") from None
    return body
