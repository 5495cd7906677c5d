"""Reading an invite from a file as it reached the user: bare, quoted, or in a saved message.

Nothing is guessed. The invite's checksum tells which reading of a text is right.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

from ska.common import files
from ska.common.files import StrPath
from ska.errors import InputError
from ska.protocol import invite
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.protocol.invite import Absent, Invite, Several

ERASED = Secret(bytes(KEY_BYTES))
"""The voucher in a used invite's file."""
_MAX_MAIL_BYTES = 8 * 1024 * 1024
# Some mail programs quote with the writer's initials, which are base64's letters too.
_QUOTING = re.compile(rb"(?<![^\r\n])[^\r\n]*>")
# Not `html.parser`, which takes quadratic time over tags that never close.
_NEW_LINE_TAG = re.compile(r"<(?:br|div|li|p|pre|tr)\b[^<>]*>", re.IGNORECASE)
_TAG = re.compile(r"<[A-Za-z/!][^<>]*>")
# What comes before a message's headers: an mbox's separator, or a BOM or a length.
_BEFORE_HEADERS = re.compile(rb"\A[^A-Za-z]+|^From .*\n(?=[\w-]+:)", re.MULTILINE)


def read(source: StrPath | BinaryIO) -> Invite:
    name = source if isinstance(source, str | os.PathLike) else "on the input"
    try:
        if not isinstance(source, str | os.PathLike):
            return _decode(source.read(invite.MAX_BYTES + 1))
        with open(source, "rb") as file:
            return _decode(file.read(invite.MAX_BYTES + 1))
    except OSError as error:
        raise InputError(
            f"cannot read the invite {name}: {error.strerror}; check the path"
        ) from None
    except InputError as error:
        raise InputError(f"cannot use the invite {name}: {error}") from None


def read_bare(path: StrPath) -> Invite | None:
    """Return the invite, if this is an ordinary file that holds just one and nothing else."""
    if os.path.isfile(path):
        with suppress(OSError, InputError), open(path, "rb") as file:
            found = Invite.decode(text := file.read(invite.MAX_BYTES + 1))
            if text.split() == found.encode().split():
                return found
    return None


def erase_keys(path: StrPath, used: Invite) -> None:
    """Take the signing keys out of a used invite's file, as a lying server would honour them.

    The rest stays, so that enrolling with it again still says what became of it.
    """
    if not used.vouching or used.prefix or read_bare(path) != used:
        return
    blank = used.vouching._replace(voucher=ERASED, signing=Secret(b""))
    if blank == used.vouching:
        return
    folder, name = os.path.split(path := os.path.realpath(path))
    draft = os.path.join(folder, f".{name[:48]}.{used.terms.device_id.hex()}")
    try:
        with suppress(FileNotFoundError):
            os.unlink(draft)
        files.create(draft, used._replace(vouching=blank).encode())
        os.replace(draft, path)
        files.sync_directory(folder)
    except OSError as error:
        with suppress(OSError):
            os.unlink(draft)
        raise files.failure("write", path, error) from None


def _decode(data: bytes) -> Invite:
    plain = _attempt([data])
    if isinstance(plain, Invite) and plain.encode() == data:
        return plain
    if len(data) > _MAX_MAIL_BYTES:
        outcomes = [plain]
        if isinstance(plain, Absent):
            raise InputError(
                f"it is over {_MAX_MAIL_BYTES >> 20} MiB and no plain invite; save the invite alone"
            )
    else:
        # Every part counts: an invite in the text must not hide another that is attached.
        outcomes = [_attempt(_readings(body)) for body in _bodies(data)]
        if not any(isinstance(each, Invite) for each in outcomes):
            outcomes.append(plain)
    return _the_one(outcomes)


def _the_one(outcomes: list[Invite | InputError]) -> Invite:
    found = [each for each in outcomes if isinstance(each, Invite)]
    errors = [each for each in outcomes if isinstance(each, InputError)]
    if any(each != found[0] for each in found) or any(isinstance(e, Several) for e in errors):
        raise Several
    if not found:
        raise next((error for error in errors if not isinstance(error, Absent)), Absent())
    return found[0]


def _attempt(readings: Iterable[bytes]) -> Invite | InputError:
    """Return what the first telling reading of one text holds."""
    failure: InputError = Absent()
    for text in readings:
        try:
            return Invite.decode(text)
        except Several as error:
            return error
        except InputError as error:
            failure = error if isinstance(failure, Absent) else failure
    return failure


def _bodies(data: bytes) -> Iterator[bytes]:
    """Yield each part of each message, decoded. Other text is a message without headers."""
    import email

    # The zero bytes of UTF-16 would hide headers, tags and quoting.
    for message in _BEFORE_HEADERS.split(data.replace(b"\0", b"")):
        with suppress(RecursionError):
            for part in email.message_from_bytes(message).walk():
                if isinstance(body := part.get_payload(decode=True), bytes):
                    yield body.replace(b"\0", b"")


def _readings(body: bytes) -> Iterator[bytes]:
    """Yield the text with and without its markup and quoting, the cleanest first."""
    import html

    text = _TAG.sub("", _NEW_LINE_TAG.sub("\n", body.decode("latin-1")))
    with suppress(ValueError):  # A character's number has thousands of digits.
        text = html.unescape(text)
    for each in (text.encode(), body):
        yield _QUOTING.sub(b"", each)
        yield each
