"""The backup file, which is the same for both databases and has the store's format number.

It is a magic line and then frames, each behind its length: the header, its digest, its MAC,
a page with the keystone, pages of the plain tables, devices and events, and an empty page that
marks the end. Each page is sealed under the storage key that the header names, and bound to the
header and to its own position.
Links and wrap keys are left out, as a restore voids the former and replaces the latter.
"""

import hmac
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ska.errors import AuthenticationFailed, InputError, Malformed
from ska.protocol import identity, labels
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import digest, mac, seal, unseal
from ska.protocol.encoding import join, number, read_number, split
from ska.server import directory
from ska.server.keystone import Keystone
from ska.server.store import migrations, tables
from ska.server.store.database import Row
from ska.server.store.devices import DeviceKeys
from ska.server.store.migrations import Named
from ska.server.store.rows import ACTIVE, SUSPENDED, DeviceRow, EventRow, IdentityRow, StorageKeyRow
from ska.server.store.schema import FORMAT
from ska.server.vault import KeyLost, Vault, VaultUnavailable

_MAGIC = b"SKA backup\n"
_DEVICES, _EVENTS, _END = b"devices", b"events", b"end"
_KEYSTONE = b"keystone"
PLAIN_TABLES: Sequence[tables.Table[Any]] = (
    tables.DECISIONS,
    tables.CHARTERS,
    tables.WARRANTS,
    tables.RULES,
)
"""Those that hold no secret, and are saved as they are."""
_KINDS = _KEYSTONE, _DEVICES, _EVENTS, *(table.name.encode() for table in PLAIN_TABLES)
_PAGE_BYTES = 1024 * 1024
_MAX_FRAME_BYTES = 64 * 1024 * 1024
# Later formats name their columns in the first row of each page.
_COLUMNS_OF_FORMAT_1 = {
    _DEVICES: "id name status group_names terms invited invite_expires keyed seen counter "
    "generation secrets fingerprint request_digest reply identity",
    _EVENTS: "at event device detail times",
}


class Header(NamedTuple):
    deployment: bytes
    created: int
    request_limit: int
    kems: str
    generation: int
    handle: str
    protected: bytes


class SavedDevice(NamedTuple):
    row: DeviceRow
    keys: DeviceKeys
    identity: IdentityRow | None

    @property
    def is_sound(self) -> bool:
        """Format 1 saved rows as it found them, damaged or not."""
        row = self.row
        if row.uses is not None:
            return True
        if row.status in (ACTIVE, SUSPENDED):
            return migrations.is_consistent(row) and (
                identity.fingerprint(self.identity.identity if self.identity else b"")
                == row.fingerprint
            )
        return not row.terms or migrations.is_consistent(row)


class SavedKeystone(NamedTuple):
    keystone: Keystone
    epoch: int


class Summary(NamedTuple):
    file: str
    created_at: int
    devices: int
    events: int
    bytes: int


def header_key(path: Path) -> Secret:
    """The header picks a key of the vault, where on a shared KMS others can make one too."""
    return directory.check_key(path, b"header")


class Writer:
    """Takes the keystone, the plain tables, the devices and the events, in that order."""

    def __init__(self, stream: BinaryIO, header: Header, mac_key: Secret, key: Secret) -> None:
        self._stream, self._header, self._key = stream, header, key
        self._positions = itertools.count()
        self._devices = self._events = 0
        encoded = join(number(FORMAT), _encode(header))
        self._checksum = digest(labels.BACKUP, encoded)
        self._size = stream.write(
            _MAGIC + join(encoded, self._checksum, mac(mac_key, self._checksum))
        )

    def keystone(self, saved: SavedKeystone) -> None:
        row = saved.keystone.secret.reveal(), saved.keystone.pointer, saved.epoch
        self._rows(_KEYSTONE, ("secret", "pointer", "epoch"), [row])

    def table[R: NamedTuple](self, table: tables.Table[R], page: Sequence[R]) -> None:
        self._rows(table.name.encode(), table.row._fields, page)

    def devices(self, page: Iterable[SavedDevice]) -> None:
        rows = []
        for row, keys, public in page:
            # The page's seal stands in for the row's own.
            plain = row._replace(generation=0, secrets=join(*(key.reveal() for key in keys)))
            self._devices += row.uses is None
            rows.append((*plain, *(public[1:] if public else (None, None, None))))
        self._rows(_DEVICES, (*DeviceRow._fields, "identity", "signed_prekey", "attestation"), rows)

    def events(self, page: Sequence[EventRow]) -> None:
        columns = "at", "event", "device", "detail", "times", "actor", "origin"
        self._rows(_EVENTS, columns, [(*row[1:5], *row[6:]) for row in page])
        self._events += len(page)

    def finish(self, name: str) -> Summary:
        self._page(_END)
        return Summary(name, self._header.created, self._devices, self._events, self._size)

    def _rows(self, kind: bytes, columns: Row, rows: Sequence[Row]) -> None:
        encoded = list(map(_encode, rows))
        # Some KEMs have public keys of a megabyte.
        step = max(_PAGE_BYTES // max(map(len, encoded)), 1)
        for start in range(0, len(encoded), step):
            self._page(kind, _encode(columns), *encoded[start : start + step])

    def _page(self, *fields: bytes) -> None:
        associated = join(self._checksum, number(next(self._positions)))
        sealed = seal(self._key, labels.BACKUP, join(*fields), associated, os.urandom)
        self._size += self._stream.write(join(sealed))


class Reader:
    """A backup of `deployment`. Each pass reads and authenticates the file from its start."""

    def __init__(
        self,
        stream: BinaryIO,
        name: str,
        deployment: bytes,
        key: Secret,
        vault: Vault,
        listed: Callable[[int], StorageKeyRow | None] = lambda _: None,
    ) -> None:
        """`listed` gives the store's row of a storage key, which may have moved between vaults."""
        self._stream = stream
        self.name = name
        if stream.read(len(_MAGIC)) != _MAGIC:
            raise InputError(
                f"{name} is not an SKA backup; give a file that `ska backup` wrote, "
                "unpacked and copied as binary"
            )
        self._format, self.header, self._checksum = self._read_header()
        if self.header.deployment != deployment:
            raise InputError(f"{name} is a backup of another key server; check the file and --dir")
        if not hmac.compare_digest(self._frame(), mac(key, self._checksum)):
            raise InputError(
                f"{name} is damaged, or was not made with this server's {directory.CA_KEY}; "
                "use another copy or backup"
            )
        self._start = stream.tell()
        self._vault = vault
        self._listed = listed
        self._key = self.release_key()

    def release_key(self) -> Secret:
        try:
            return self._release_key()
        except VaultUnavailable as error:
            raise VaultUnavailable(
                f"cannot open {self.name}, which needs the vault as it was when the backup was "
                f"made, or up to backup_days later: {error}"
            ) from None

    def _release_key(self) -> Secret:
        try:
            return self._vault.release(self.header.handle, self.header.protected)
        except KeyLost:
            if not (row := self._listed(self.header.generation)):
                raise
        return self._vault.release(row.handle, row.protected)

    def verify(self) -> tuple[Summary, list[str]]:
        """Also return the names of the devices that were damaged before they were saved."""
        self.keystone()
        for table in PLAIN_TABLES:
            sum(map(len, self.table(table)))
        devices, damaged = 0, []
        for page in self.devices():
            devices += sum(saved.row.uses is None for saved in page)
            damaged += [ascii(saved.row.name) for saved in page if not saved.is_sound]
        events = sum(map(len, self.events()))
        return Summary(
            self.name, self.header.created, devices, events, self._stream.tell()
        ), damaged

    def keystone(self) -> SavedKeystone | None:
        """Return None for a backup of format 1."""
        for kind, page in self._pages(_KEYSTONE):
            match kind, page:
                case b"keystone", [
                    {"secret": bytes(secret), "pointer": bytes(at), "epoch": int(epoch)}
                ]:
                    return SavedKeystone(Keystone(Secret(secret), at), epoch)
            break
        if self._format > 1:
            raise self._damaged()
        return None

    def table[R: NamedTuple](self, table: tables.Table[R]) -> Iterator[list[R]]:
        for kind, page in self._pages(wanted := table.name.encode()):
            if kind in (_DEVICES, _EVENTS):
                return
            if kind == wanted:
                yield self._typed(table, page)

    def devices(self) -> Iterator[list[SavedDevice]]:
        for kind, page in self._pages(_DEVICES):
            if kind == _EVENTS:
                return
            if kind != _DEVICES:
                continue
            try:
                saved = list(map(self._device, page))
            except Malformed, LookupError, TypeError:
                raise self._damaged() from None
            yield saved

    def events(self) -> Iterator[list[EventRow]]:
        for kind, page in self._pages(_EVENTS):
            if kind == _EVENTS:
                yield self._typed(tables.AUDIT, [{"id": 0, "hour": None} | row for row in page])

    def _typed[R: NamedTuple](self, table: tables.Table[R], page: list[Named]) -> list[R]:
        try:
            rows = [migrations.upgraded(table, row, self._format) for row in page]
        except LookupError:
            raise self._damaged() from None
        if not all(map(migrations.has_right_types, rows)):
            raise self._damaged()
        return rows

    def _device(self, named: Named) -> SavedDevice:
        row = migrations.upgraded(tables.DEVICES, named, self._format)
        if not migrations.has_right_types(row):
            raise Malformed
        public = IdentityRow(
            row.id,
            named["identity"] or b"",
            named.get("signed_prekey") or b"",
            named.get("attestation") or b"",
        )
        if not migrations.has_right_types(public):
            raise Malformed
        keys = DeviceKeys(*map(Secret, split(row.secrets)))
        return SavedDevice(row._replace(secrets=b""), keys, public if public.identity else None)

    def _read_header(self) -> tuple[int, Header, bytes]:
        try:
            encoded = self._frame()
            version, *fields = split(encoded) or [b""]
            if not 1 <= (found := read_number(version)) <= FORMAT:
                raise InputError(
                    f"{self.name} has format {found} and this SKA reads {FORMAT}; update SKA"
                )
            if (checksum := self._frame()) != digest(labels.BACKUP, encoded):
                raise Malformed
            row = _decode(*fields)
            if not migrations.has_right_types(header := Header(*row)):
                raise Malformed
            return found, header, checksum
        except Malformed, ValueError, TypeError:
            raise self._damaged() from None

    def _pages(self, wanted: bytes) -> Iterator[tuple[bytes, list[Named]]]:
        """Pages of other kinds are authenticated, and come with no rows."""
        self._stream.seek(self._start)
        for position in itertools.count():
            associated = join(self._checksum, number(position))
            try:
                kind, *encoded = split(unseal(self._key, labels.BACKUP, self._frame(), associated))
                if kind == _END:
                    break
                if kind not in _KINDS:
                    raise Malformed
                named = self._named(kind, encoded) if kind == wanted else []
            except AuthenticationFailed, Malformed, ValueError, LookupError:
                raise self._damaged() from None
            yield kind, named
        if self._stream.read(1):
            raise self._damaged()

    def _named(self, kind: bytes, encoded: list[bytes]) -> list[Named]:
        rows = list(map(_decode, encoded))
        columns = _COLUMNS_OF_FORMAT_1[kind].split() if self._format == 1 else rows.pop(0)
        return [dict(zip(columns, row, strict=True)) for row in rows]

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
