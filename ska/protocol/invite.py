"""The invite: one file that lets one named device enrol once."""

import base64
import binascii
import string
from typing import NamedTuple

from ska.errors import InputError, Malformed
from ska.protocol import labels
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.protocol.crypto.symmetric import DIGEST_BYTES, digest
from ska.protocol.encoding import join, number, read_number, read_texts, sized, split, texts
from ska.protocol.route import MAX_URLS, Route
from ska.protocol.scheme import ID_BYTES, Terms
from ska.protocol.shares import WrapKey
from ska.protocol.structures import Name, pack, unpack
from ska.protocol.trust import Charter

FORMAT = 2
MAX_BYTES = 32 * 1024 * 1024

_LINE = 64
_BEGIN, _END = b"BEGINSKAINVITE", b"ENDSKAINVITE"
# Only base64's own letters count, so quoting, wrapping and re-encoding change nothing.
_IGNORED = bytes(set(range(256)) - set((string.ascii_letters + string.digits + "+/").encode()))
# Every invite opens alike, and its first 60 letters include the device's id.
_OPENINGS = tuple(base64.b64encode(bytes([each + 1, 0, 0])) for each in range(FORMAT))
_HEAD = 60
_ADVICE = "copy it again, whole, into a plain text file, or ask for a new one"


class Absent(InputError):
    def __init__(self) -> None:
        super().__init__("it has no BEGIN SKA INVITE line; give the file that `ska invite` wrote")


class Several(InputError):
    def __init__(self) -> None:
        super().__init__("it holds more than one invite; save each in a file of its own")


class Vouching(NamedTuple):
    """What lets a device sign its own card."""

    charter: Charter
    warrants: tuple[bytes, ...]
    voucher: Secret
    signing: Secret
    """The key with which an admin or inviter signs warrants; else empty."""
    signing_warrant: bytes


class _Since2(NamedTuple):
    sealed_pass: bytes = b""
    vouching: Vouching | None = None
    prefix: Name | None = None
    replaces: bool = False
    proxy_ca: bytes = b""


class Invite(NamedTuple):
    terms: Terms
    wrap_keys: tuple[WrapKey, ...]
    urls: tuple[str, ...]
    ca: bytes
    """The certificates of the server's CAs, in PEM."""
    credential: Secret
    """The client's private key and certificate, in PEM."""
    expires: int
    secret: Secret
    sealed_pass: bytes = b""
    """Empty in format 1."""
    vouching: Vouching | None = None
    """None if the deployment had no authority."""
    prefix: str | None = None
    """Set in a token."""
    replaces: bool = False
    proxy_ca: bytes = b""

    @property
    def route(self) -> Route:
        return Route(self.urls[:MAX_URLS], self.ca, self.proxy_ca)

    def encode(self) -> bytes:
        payload = bytes([FORMAT]) + join(
            self.terms.encode(),
            join(*(key.public for key in self.wrap_keys)),
            texts(self.urls),
            self.ca,
            self.credential.reveal(),
            number(self.expires),
            self.secret.reveal(),
            pack(
                _Since2(self.sealed_pass, self.vouching, self.prefix, self.replaces, self.proxy_ca)
            ),
        )
        text = base64.b64encode(payload + digest(labels.INVITE_CHECKSUM, payload)).rstrip(b"=")
        what = f"invite enrols {self.terms.name} once"
        if self.prefix:
            what = f"token enrols devices whose names start with {self.prefix}"
        lines = [
            f"This {what}. Keep it secret.".encode(),
            b"-----BEGIN SKA INVITE-----",
            *(text[at : at + _LINE] for at in range(0, len(text), _LINE)),
            b"-----END SKA INVITE-----\n",
        ]
        return b"\n".join(lines)

    @classmethod
    def decode(cls, file: bytes) -> Invite:
        """Errors never quote the file, which is a secret even when it is the wrong one."""
        payload = _unarmour(file)
        if not 1 <= payload[0] <= FORMAT:
            raise InputError(f"it has format {payload[0]} and this SKA reads {FORMAT}; update SKA")
        try:
            fields = split(payload[1:] + (join(pack(_Since2())) if payload[0] == 1 else b""), 8)
            encoded_terms, publics, urls, ca, credential, expires, secret, more = fields
            terms = Terms.decode(encoded_terms)
            wrap_keys = read_wrap_keys(terms, publics)
            if tuple(key.id for key in wrap_keys) != terms.wrap_key_ids:
                raise Malformed
            if not (urls and ca and ca.isascii()):
                raise Malformed
            return cls(
                terms,
                wrap_keys,
                read_texts(urls),
                ca,
                Secret(credential),
                read_number(expires),
                Secret(sized(secret, KEY_BYTES)),
                *unpack(_Since2, more),
            )
        except Malformed:
            raise InputError(f"it is malformed; {_ADVICE}") from None


def terms_from_token(token: Terms, name: str, fingerprint: bytes) -> Terms:
    """The id follows from the keys, so that a repeated request finds its device."""
    device_id = digest(labels.TOKEN_DEVICE, token.device_id, fingerprint)[:ID_BYTES]
    return token._replace(device_id=device_id, name=name)


def read_wrap_keys(terms: Terms, publics: bytes) -> tuple[WrapKey, ...]:
    kems = terms.scheme.wrap_kems
    return tuple(map(WrapKey, kems, split(publics, len(kems)), strict=True))


def _unarmour(file: bytes) -> bytes:
    if len(file) > MAX_BYTES:
        raise InputError(f"it is over {MAX_BYTES >> 20} MiB; give the file that `ska invite` wrote")
    blocks = file.translate(None, _IGNORED).split(_BEGIN)[1:]
    if not blocks:
        raise Absent
    bodies = {block.partition(_END)[0] for block in blocks}
    payloads = set(filter(None, map(_checked, bodies)))
    # A snipped quote of the same invite, or a mention of the markers, is no second invite.
    heads = {body[:_HEAD] for body in bodies if body.startswith(_OPENINGS) and len(body) >= _HEAD}
    if len(payloads) > 1 or (payloads and len(heads) > 1):
        raise Several
    if not payloads:
        raise InputError(f"it is damaged or cut short; {_ADVICE}")
    return payloads.pop()


def _checked(body: bytes) -> bytes:
    """Return the payload, or nothing if its checksum is wrong."""
    try:
        raw = base64.b64decode(body + b"==")
    except binascii.Error:
        return b""
    payload, checksum = raw[:-DIGEST_BYTES], raw[-DIGEST_BYTES:]
    return payload if checksum == digest(labels.INVITE_CHECKSUM, payload) else b""
