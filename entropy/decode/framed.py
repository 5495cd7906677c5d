"""Keys in PEM, DER and OpenSSH files. The framing is never scored, as it is not random."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from entropy.decode import alphabets, material
from entropy.decode.lines import from_base64
from entropy.decode.material import Material
from entropy.decode.text import Collector, Text
from entropy.sample import MAX_KEY_BYTES, InputError, Sample
from entropy.store import Data
from entropy.structure import UNIFORM

# A key's line (0 in a binary file), the function that takes it apart, and the key.
Framed = tuple[int, Callable[[Any], Material], Any]

ARMOUR = re.compile(r"---- ?-?(BEGIN|END) ([^-\n]*?) ?-?----")
SSH_KEY = re.compile(r"(?<![\w-])((?:ssh|ecdsa|sk)-[\w@.-]{1,60}) +(AAAA[\w+/=]+)")
_BARE_KEY = re.compile(r"[A-Za-z0-9+/=]{32,}")
_OTHER_FRAMING = re.compile("PGP|KEY$|CERT|CMS|PKCS|CRL")
_TAGS = b"\x02\x03\x04\x30\x81\xa0\xa1"  # Of the elements of keys and certificates.
# A long SEQUENCE that opens with a version or with another SEQUENCE, and then a usual tag.
_KEY_START = re.compile(
    rb"(?s)\x30\x82..(?:\x02\x01[\x00-\x03][\x02\x30]|\x30\x82..\xa0\x03|\x30[\x0b\x0d]\x06\x09)"
)


def collect(keys: Iterable[Framed], format: str) -> Sample:
    """Join the material of keys. Each may have its own structure."""
    whole, uniform, count = Collector(), Collector(), 0
    forms: dict[str, None] = {}
    keys = iter(keys)
    while batch := list(islice(keys, 1024)):
        found = []
        for line, take_apart, key in batch:
            count += 1
            try:
                found.append(take_apart(key))
            except ValueError as error:
                raise InputError(
                    f"{f'the key at line {line}' if line else f'item {count}'} {error}, so it gets "
                    "no verdict; export the key unencrypted, as `openssl pkey` does"
                ) from None
        whole.add([key for key, _ in found], [line for line, *_ in batch if line])
        uniform.add([form.extract(key) for key, form in found])
        forms |= {form.explanation: None for _, form in found if form is not UNIFORM}
    sample = replace(whole.finish(format), is_framed=True)
    return (
        replace(sample, uniform_part=uniform.finish(format), notes=(*forms,)) if forms else sample
    )


def from_pem(text: Text) -> Sample:
    sample = collect(_blocks(text), "pem")
    if not sample.data:
        raise InputError("it has no PEM block that holds a key; check --format and the BEGIN line")
    return sample


def from_ssh(text: Text) -> Sample:
    """Read public keys one to a line, as in a .pub file, authorized_keys or known_hosts."""

    def keys() -> Iterator[Framed]:
        for number, line in text.lines():
            if not (found := SSH_KEY.search(line)):
                raise InputError(f"line {number} is not an OpenSSH public key; fix or remove it")
            yield number, material.of_ssh, f"{found[1]} {found[2]}".encode()

    return collect(keys(), "ssh")


def from_der(sample: Sample) -> Sample:
    """Read DER keys that follow one another, in a binary file or in decoded text."""

    def keys() -> Iterator[Framed]:
        offset = 0
        while offset < len(sample.data):
            if not (size := der_size(sample.data, offset)):
                raise InputError(f"byte {offset:,} does not start a whole DER key; copy it whole")
            yield sample.line_at(offset) or 0, material.of_der, sample.data[offset : offset + size]
            offset += size

    return collect(keys(), "der")


def der_size(data: Data, offset: int = 0) -> int | None:
    """Return the size of the ASN.1 SEQUENCE at an offset, if a whole one is there.

    Random bytes often start like one, so its elements must fill it exactly.
    """
    start, end = _content(data, offset)
    if data[offset : offset + 1] != b"\x30" or not start < end <= min(
        len(data), offset + MAX_KEY_BYTES
    ):
        return None
    if data[start : start + 1] not in (b"\x02", b"\x30"):
        return None
    for count in range(1, 17):
        tag, (_, start) = data[start : start + 1][0], _content(data, start)
        if tag not in _TAGS or start >= end:
            return end - offset if start == end and count > 1 and tag in _TAGS else None
    return None


def starts_like_a_key(data: Data) -> bool:
    """Is this the start of a DER key or certificate, whole or not?"""
    return bool(der_size(data) or _KEY_START.match(data[:16]))


def _content(data: Data, offset: int) -> tuple[int, int]:
    header = data[offset : offset + 6].ljust(6, b"\0")
    extra = header[1] - 0x80 if header[1] > 0x80 else 0
    start = offset + 2 + extra
    return start, start + (int.from_bytes(header[2 : 2 + extra]) if extra else header[1])


def _blocks(text: Text) -> Iterator[Framed]:
    start, label, size = 0, None, 0
    body: list[str] = []
    for number, line in text.lines():
        # Each piece of text is followed by the word and the label of an armour line, if any.
        parts = [*ARMOUR.split(line), None, None]
        for piece, word, name in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            if label is not None:
                body.append(piece or "")
                if (size := size + len(body[-1])) > 2 * MAX_KEY_BYTES:
                    raise InputError(
                        f"the PEM block at line {start} is too long; remove its BEGIN and END lines"
                    )
            elif _BARE_KEY.fullmatch((piece or "").rstrip()):
                raise InputError(
                    "it mixes PEM blocks with bare hex or base64; score them separately"
                )
            elif found := SSH_KEY.search(piece or ""):
                yield number, material.of_ssh, f"{found[1]} {found[2]}".encode()
            if word == "BEGIN" and label is None:
                start, label, body, size = number, name, [], 0
            elif word == "END" and label is not None and name == label:
                if not label.endswith("PARAMETERS"):  # OpenSSL writes them before an EC key.
                    yield start, _of_block, (label, "\n".join(body))
                label = None
            elif word:
                raise _unmatched(number if label is None else start)
    if label is not None:
        raise _unmatched(start)


def _unmatched(line: int) -> InputError:
    return InputError(f"the PEM block at line {line} has no matching BEGIN and END; copy it whole")


def _of_block(block: tuple[str, str]) -> Material:
    label, body = block
    if "ENCRYPTED" in label or "ENCRYPTED" in body[:40]:
        raise ValueError("is encrypted")
    if label.startswith("SSH2"):  # RFC 4716 has headers, which may run on after a backslash.
        body = re.sub(r"(?m)^.*:(?:.*\\\n)*.*", "", body)
    # Blocks that were pasted from JSON keep their line ends as escapes.
    word = "".join(body.replace("\\n", "").split()).encode("ascii", "replace")
    is_hex = label.startswith("OpenVPN Static key") and alphabets.fits(word, "hex")
    data = bytes.fromhex(word.decode()) if is_hex and len(word) % 2 == 0 else from_base64(word)
    if label.startswith("PGP"):
        raise ValueError("is OpenPGP, which cannot be taken apart")
    if not data:
        raise ValueError("is not valid base64")
    if label == "OPENSSH PRIVATE KEY":
        armour = b"-----%s OPENSSH PRIVATE KEY-----\n"
        return material.of_ssh(armour % b"BEGIN" + word + b"\n" + armour % b"END")
    if label == "SSH2 PUBLIC KEY":
        return material.of_ssh(data[4 : 4 + int.from_bytes(data[:4])] + b" " + word)
    if _OTHER_FRAMING.search(label) or starts_like_a_key(data):
        return material.of_der(data)
    return data, UNIFORM
