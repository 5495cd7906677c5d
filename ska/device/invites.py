"""Reading an invite from a file as it reached the user: bare, quoted, or in a saved message."""

import os
import re
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import BinaryIO

from ska.common.files import StrPath
from ska.errors import InputError
from ska.protocol import invite
from ska.protocol.invite import Invite

_MAX_MAIL_BYTES = 8 * 1024 * 1024
# Some mail programs quote with the writer's initials, which are base64's letters too.
_QUOTING = re.compile(rb"(?m)^(?:[ \t]*\w{0,16}>)+")


def read(source: StrPath | BinaryIO) -> Invite:
    is_path = isinstance(source, str | os.PathLike)
    name = source if is_path else "on the input"
    try:
        with (
            open(source, "rb")
            if isinstance(source, str | os.PathLike)
            else nullcontext(source) as file
        ):
            return _decode(file.read(invite.MAX_BYTES + 1))
    except OSError as error:
        raise InputError(
            f"cannot read the invite {name}: {error.strerror}; check the path"
        ) from None
    except InputError as error:
        raise InputError(f"cannot use the invite {name}: {error}") from None


def _decode(data: bytes) -> Invite:
    """The invite's checksum tells which reading of a message is right."""
    try:
        return Invite.decode(data)
    except InputError as error:
        failures = [error]
    found: list[Invite] = []
    with suppress(RecursionError, ValueError, AssertionError):  # From the two parsers below.
        for text in _readings(data) if len(data) <= _MAX_MAIL_BYTES else ():
            try:
                found.append(Invite.decode(_QUOTING.sub(b"", text)))
            except InputError as error:
                failures.append(error)
    if any(each != found[0] for each in found) or any(
        isinstance(e, invite.Several) for e in failures[1:]
    ):
        raise invite.Several
    if not found:
        raise next((each for each in failures if not isinstance(each, invite.Absent)), failures[0])
    return found[0]


def _readings(data: bytes) -> Iterator[bytes]:
    import email
    from html.parser import HTMLParser

    class Text(HTMLParser):
        def handle_data(self, data: str) -> None:
            pieces.append(data)

        def handle_starttag(self, tag: str, attrs: object) -> None:
            pieces.append("\n" if tag in ("br", "p", "div") else "")

    for part in email.message_from_bytes(data).walk():
        if isinstance(body := part.get_payload(decode=True), bytes):
            # The zero bytes of UTF-16 would hide tags and quoting.
            pieces: list[str] = []
            page = Text()
            page.feed((body := body.replace(b"\0", b"")).decode("latin-1"))
            page.close()
            yield "".join(pieces).encode("latin-1", "ignore")
            if part.get_content_subtype() != "html":
                yield body
