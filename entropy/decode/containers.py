"""Keys inside JSON and PEM."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from entropy import structure
from entropy.decode.lines import from_base64, from_lines
from entropy.sample import InputError, Sample

_SPACE = re.compile(r"\s*")
_ARMOUR = re.compile(r"-----(BEGIN|END) ([^-\r\n]*)-----")


def from_json(text: str) -> Sample:
    """Read the `key` of each object that `ska session --json` printed, or a list of strings."""
    try:
        documents = list(_documents(text))
    except json.JSONDecodeError as error:
        raise InputError(
            f"line {error.lineno} is not valid JSON; keep only what `ska session --json` printed"
        ) from None
    except (RecursionError, ValueError):
        raise InputError("its JSON is nested too deeply or has too long a number") from None
    items = [item for document in documents for item in _items(document)]
    if all(isinstance(item, str) for item in items):
        return replace(from_lines("\n".join(items), None), format="json")
    keys = []
    for number, item in enumerate(items, 1):
        value = item.get("key") if isinstance(item, dict) else None
        if not isinstance(value, str) or not (key := from_base64(value.encode("ascii", "replace"))):
            raise InputError(
                f'JSON item {number} has no "key" in base64; '
                "keep only what `ska session --json` printed"
            )
        if len(value) >= 32 and re.fullmatch("[0-9a-f]+|[0-9A-F]*[0-9][0-9A-F]*", value):
            raise InputError(
                f'JSON item {number} has a "key" that looks like hex, where base64 is expected; '
                "save the keys one to a line"
            )
        keys.append(key)
    return Sample.of_keys(keys, "json")


def _documents(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        document, position = decoder.raw_decode(text, space.end())
        yield document


def _items(document: Any) -> list[Any]:
    if isinstance(document, dict) and "keys" in document:
        document = document["keys"]
    return document if isinstance(document, list) else [document]


def from_pem(text: str) -> Sample:
    """Read each block as one key, without the ASN.1 around it where it has a raw form."""
    outside, *parts = _ARMOUR.split(text)
    if not parts:
        raise InputError("it has no complete PEM block; check --format and the BEGIN line")
    # Each block is BEGIN, label, body, END, label, and the text after it.
    blocks = [parts[i : i + 6] for i in range(0, len(parts), 6)]
    keys, forms, framed = [], set(), False
    for number, block in enumerate(blocks, 1):
        if len(block) < 6 or (block[0], block[3], block[4]) != ("BEGIN", "END", block[1]):
            raise InputError(f"PEM block {number} has no matching BEGIN and END; copy it whole")
        label, body = block[1:3]
        if "ENCRYPTED" in label or "ENCRYPTED" in body[:40]:
            raise InputError(f"PEM block {number} is encrypted; decrypt it to score the key")
        der = from_base64("".join(body.split()).encode("ascii", "replace"))
        if not der:
            raise InputError(f"PEM block {number} is not valid base64; copy it whole")
        key, form = _unwrap(label, der)
        framed |= key is der and _is_der(der)
        keys.append(key)
        forms.add(form)
    loose = "\n".join([outside, *(block[5] for block in blocks)])
    if re.search(r"(?m)^[A-Za-z0-9+/=]{32,}\s*$", loose):
        raise InputError("it mixes PEM blocks with bare hex or base64; score them separately")
    if len(forms) > 1:
        raise InputError("its PEM blocks hold different kinds of key; score each kind separately")
    sample = Sample.of_keys(keys, "pem", forms.pop())
    note = "This PEM has no raw form, so its ASN.1 framing is scored too, and is not random."
    return replace(sample, notes=(*sample.notes, note)) if framed else sample


def _is_der(data: bytes) -> bool:
    """Is this one ASN.1 SEQUENCE?"""
    if len(data) < 4 or data[0] != 0x30:
        return False
    extra = data[1] - 0x80 if data[1] > 0x80 else 0
    length = int.from_bytes(data[2 : 2 + extra]) if extra else data[1]
    return 2 + extra + length == len(data)


def _unwrap(label: str, der: bytes) -> tuple[bytes, structure.Structure | None]:
    """Return the part of a key that was drawn at random, and its known structure."""
    if not (label.endswith(("PUBLIC KEY", "PRIVATE KEY")) and _is_der(der)):
        return der, None
    from cryptography.exceptions import InternalError, UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec, rsa

    try:
        key: Any
        if label.endswith("PUBLIC KEY"):
            key = serialization.load_der_public_key(der)
        else:
            # The key is only read, never used, and validating RSA takes a long time.
            key = serialization.load_der_private_key(der, None, unsafe_skip_rsa_key_validation=True)
    except (ValueError, TypeError, InternalError, UnsupportedAlgorithm):
        return der, None

    if isinstance(key, rsa.RSAPrivateKey):
        numbers = key.private_numbers()
        return _octets(key.key_size // 2, numbers.p, numbers.q), structure.RSA_PRIMES
    if isinstance(key, rsa.RSAPublicKey):
        return _octets(key.key_size, key.public_numbers().n), structure.LARGE_INTEGER
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return _octets(key.key_size, key.private_numbers().private_value), structure.LARGE_INTEGER
    if isinstance(key, ec.EllipticCurvePublicKey):
        return _octets(key.key_size, key.public_numbers().x), structure.LARGE_INTEGER
    raw = getattr(key, "private_bytes_raw", None) or getattr(key, "public_bytes_raw", None)
    return (raw(), structure.of_key(type(key).__name__)) if raw else (der, None)


def _octets(bits: int, *numbers: int) -> bytes:
    size = (max(bits, *(number.bit_length() for number in numbers)) + 7) // 8
    return b"".join(number.to_bytes(size) for number in numbers)
