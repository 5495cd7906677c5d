"""The backup file, which is the same for both stores.

It is a magic line and then frames, each behind its length: the header, its digest, its MAC,
pages of devices, pages of events, and an empty page that marks the end. Each page is sealed
under the storage key that the header names, and bound to the header and to its own position.
Links and wrap keys are left out, as a restore voids the former and replaces the latter.
"""

import hmac
import itertools
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ska import files
from ska.errors import AuthenticationFailed, InputError, Malformed, StorageError
from ska.files import StrPath
from ska.protocol import labels
from ska.protocol.encoding import join, number, read_number, split
from ska.protocol.secret import Secret
from ska.protocol.symmetric import combine, digest, mac, seal, unseal
from ska.server import directory, rotation, tables, wrap_keys
from ska.server.api import Server
from ska.server.database import Cursor, Row
from ska.server.sealing import Sealer
from ska.server.vault import Vault, VaultUnavailable

FORMAT = 1
EVENT_COLUMNS = "at, event, device, detail, times"

_MAGIC = b"SKA backup\n"
_DEVICES, _EVENTS, _END = b"devices", b"events", b"end"
_PAGE_BYTES = 1024 * 1024
_MAX_FRAME_BYTES = 64 * 1024 * 1024


class Header(NamedTuple):
    deployment: bytes
    created: int
    request_limit: int
    kems: str
    generation: int
    handle: str
    protected: bytes


class SavedDevice(NamedTuple):
    """The columns of `devices`, and the identity. In a backup, `secrets` is not sealed twice."""

    id: bytes
    name: str
    status: str
    group_names: str
    terms: bytes
    invited: int
    invite_expires: int
    keyed: int | None
    seen: int | None
    counter: int
    generation: int
    secrets: bytes
    fingerprint: bytes
    request_digest: bytes
    reply: bytes
    identity: bytes | None

    def __repr__(self) -> str:
        return f"<SavedDevice {self.name}>"


_WIDTHS = {_DEVICES: len(SavedDevice._fields), _EVENTS: len(EVENT_COLUMNS.split())}


class Summary(NamedTuple):
    file: str
    created_at: int
    devices: int
    events: int
    bytes: int


def device_pages(cursor: Cursor) -> Iterator[list[SavedDevice]]:
    # Not a join, which PostgreSQL may start from the first identity for every page.
    identity = "(SELECT identity FROM identities WHERE device = id)"
    columns = ", ".join((*SavedDevice._fields[:-1], identity))
    for page in tables.pages(cursor, "devices", columns, ["id"]):
        yield [SavedDevice(*row) for row in page]


def event_pages(cursor: Cursor) -> Iterator[list[Row]]:
    for page in tables.pages(cursor, "audit", f"id, {EVENT_COLUMNS}", ["id"]):
        yield [row[1:] for row in page]


def write(server: Server, file: StrPath) -> Summary:
    """Back up one moment of the store. The file appears whole or not at all."""
    target = Path(file)
    _check_new(target)
    draft = None
    try:
        descriptor, draft = tempfile.mkstemp(".partial", ".ska-backup-", target.parent)
        with open(descriptor, "wb") as stream, server.store.database.snapshot() as cursor:
            counts = _write(server, cursor, stream)
            stream.flush()
            os.fsync(descriptor)
            size = stream.tell()
        _check_new(target)
        os.rename(draft, target)
        files.sync_directory(target.parent)
    except BaseException as error:
        if draft:
            with suppress(OSError):
                os.unlink(draft)
        if isinstance(error, OSError):
            raise files.failure("write", target, error) from None
        raise
    return Summary(str(target), *counts, size)


def header_key(path: Path) -> Secret:
    """The header picks a key of the vault, where on a shared KMS others can make one too."""
    try:
        pem = (path / directory.CA_KEY).read_bytes()
    except OSError as error:
        raise files.failure("read", path / directory.CA_KEY, error) from None
    # Line ends may change when the file is copied.
    return combine(labels.BACKUP, b"header", Secret(b"".join(pem.split())))


def _check_new(target: Path) -> None:
    if os.path.lexists(target):
        raise StorageError(f"{target} already exists; move it away or choose another name")


def _write(server: Server, cursor: Cursor, stream: BinaryIO) -> tuple[int, int, int]:
    sealer = server.store.sealer
    generation = sealer.current(cursor)
    key = sealer.key(cursor, generation)
    sql = "SELECT handle, protected FROM storage_keys WHERE generation = ?"
    header = Header(
        server.store.deployment,
        int(time.time()),
        wrap_keys.request_limit(cursor),
        " ".join(rotation.current_kems(cursor, ())),
        generation,
        *cursor.query(sql, generation)[0],
    )
    encoded = join(number(FORMAT), _encode(header))
    checksum = digest(labels.BACKUP, encoded)
    stream.write(_MAGIC + join(encoded, checksum, mac(header_key(server.path), checksum)))
    positions = itertools.count()

    def write_page(kind: bytes, rows: Sequence[bytes]) -> int:
        associated = join(checksum, number(next(positions)))
        stream.write(join(seal(key, labels.BACKUP, join(kind, *rows), associated, os.urandom)))
        return len(rows)

    devices = events = 0
    for page in device_pages(cursor):
        rows = [_encode(_unsealed(sealer, cursor, device)) for device in page]
        # Some KEMs have public keys of a megabyte.
        step = max(_PAGE_BYTES // max(map(len, rows)), 1)
        for start in range(0, len(rows), step):
            devices += write_page(_DEVICES, rows[start : start + step])
    for logged in event_pages(cursor):
        events += write_page(_EVENTS, list(map(_encode, logged)))
    write_page(_END, [])
    return header.created, devices, events


def _unsealed(sealer: Sealer, cursor: Cursor, device: SavedDevice) -> SavedDevice:
    secrets = sealer.unseal(cursor, (device.id,), device.generation, device.secrets)
    return device._replace(generation=0, secrets=join(*(secret.reveal() for secret in secrets)))


class Reader:
    """A backup of `deployment`. Each pass reads and authenticates the file from its start."""

    def __init__(
        self, stream: BinaryIO, name: str, deployment: bytes, key: Secret, vault: Vault
    ) -> None:
        self._stream = stream
        self.name = name
        if stream.read(len(_MAGIC)) != _MAGIC:
            raise InputError(
                f"{name} is not an SKA backup; give a file that `ska backup` wrote, "
                "unpacked and copied as binary"
            )
        self.header, self._checksum = self._read_header()
        if self.header.deployment != deployment:
            raise InputError(f"{name} is a backup of another key server; check the file and --dir")
        if not hmac.compare_digest(self._frame(), mac(key, self._checksum)):
            raise InputError(
                f"{name} is damaged, or was not made with this server's {directory.CA_KEY}; "
                "use another copy or backup"
            )
        self._start = stream.tell()
        self._vault = vault
        self._key = self.release_key()

    def release_key(self) -> Secret:
        try:
            return self._vault.release(self.header.handle, self.header.protected)
        except VaultUnavailable as error:
            raise VaultUnavailable(
                f"cannot open {self.name}, which needs the vault as it was when the backup was "
                f"made, or up to backup_days later: {error}"
            ) from None

    def verify(self) -> Summary:
        counts = {_DEVICES: 0, _EVENTS: 0}
        for kind, rows in self._pages():
            counts[kind] += len(rows)
        size = self._stream.tell()
        return Summary(self.name, self.header.created, counts[_DEVICES], counts[_EVENTS], size)

    def devices(self) -> Iterator[list[SavedDevice]]:
        for kind, rows in self._pages():
            if kind != _DEVICES:
                return
            yield [SavedDevice(*row) for row in rows]

    def events(self) -> Iterator[list[Row]]:
        return (rows for kind, rows in self._pages() if kind == _EVENTS)

    def _read_header(self) -> tuple[Header, bytes]:
        try:
            encoded = self._frame()
            version, *fields = split(encoded) or [b""]
            if (found := read_number(version)) != FORMAT:
                raise InputError(
                    f"{self.name} has format {found} and this SKA reads {FORMAT}; update SKA"
                )
            if (checksum := self._frame()) != digest(labels.BACKUP, encoded):
                raise Malformed
            row = _decode(*fields)
            if tuple(map(type, row)) != tuple(Header.__annotations__.values()):
                raise Malformed
            return Header(*row), checksum
        except (Malformed, ValueError, TypeError):
            raise self._damaged() from None

    def _pages(self) -> Iterator[tuple[bytes, list[Row]]]:
        self._stream.seek(self._start)
        for position in itertools.count():
            associated = join(self._checksum, number(position))
            try:
                kind, *encoded = split(unseal(self._key, labels.BACKUP, self._frame(), associated))
                rows = list(map(_decode, encoded))
            except (AuthenticationFailed, Malformed, ValueError):
                raise self._damaged() from None
            if kind == _END:
                break
            if set(map(len, rows)) != {_WIDTHS.get(kind)}:
                raise self._damaged()
            yield kind, rows
        if self._stream.read(1):
            raise self._damaged()

    def _frame(self) -> bytes:
        length = int.from_bytes(self._stream.read(4))
        if not 0 < length <= _MAX_FRAME_BYTES or len(frame := self._stream.read(length)) < length:
            raise self._damaged()
        return frame

    def _damaged(self) -> InputError:
        return InputError(f"{self.name} is damaged or cut short; use another copy or backup")


def _encode(row: Row) -> bytes:
    return join(*map(_encode_value, row))


def _encode_value(value: int | str | bytes | None) -> bytes:
    if isinstance(value, int):
        return b"i" + number(value)
    if isinstance(value, str):
        return b"t" + value.encode()
    return b"" if value is None else b"b" + value


def _decode(data: bytes) -> Row:
    return tuple(map(_decode_value, split(data)))


def _decode_value(field: bytes) -> int | str | bytes | None:
    match field[:1]:
        case b"i":
            return read_number(field[1:])
        case b"t":
            return field[1:].decode()
        case b"b":
            return field[1:]
    return None
