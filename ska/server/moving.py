"""Moving a deployment's keys to another vault, while the server runs.

The keys are copied, one transaction points the store at the copies, and only then are the originals
erased. If this is cut short, the server works on, and the next run finishes or undoes the job.
"""

import os
import re
import time
import tomllib
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from ska.common import files, settings
from ska.common.files import Locked, StrPath
from ska.errors import ConfigError, InputError, SkaError, Unavailable
from ska.protocol.crypto.secret import Secret
from ska.protocol.shares import WrapKey
from ska.server import backup, config, directory, keystone
from ska.server.admin.facade import Server
from ska.server.keystone import Keystone
from ska.server.service import checks
from ska.server.store.records import Records
from ska.server.store.rows import StorageKeyRow, WrapKeyRow
from ska.server.vault import KeyLost, Vault, embedded, kinds, pending
from ska.server.vault.local import LocalVault
from ska.server.vault.pending import End, Move

_SETTING = re.compile(r"""(?m)^[ \t]*["']?kms["']?[ \t]*=[^\r\n]*""")
_EXAMPLE = re.compile(r"(?m)^# kms = [^\r\n]*")


class Moved(NamedTuple):
    keys_moved: int
    backup: str | None
    """One that opens with the new vault."""


class _Keys(NamedTuple):
    """What the store lists of the vault."""

    pointer: bytes
    storage: list[StorageKeyRow]
    wrap: list[WrapKeyRow]

    @classmethod
    def read(cls, records: Records) -> _Keys:
        # Whoever changes keys takes this lock, and so did a killed move whose commit is under way.
        pointer = records.decisions.meta(lock=True).keystone
        records.check_keys()
        storage = sorted(each.row for each in records.storage_keys.rows.survey())
        return cls(pointer, storage, sorted(each.row for each in records.wrap_keys.rows.survey()))

    @property
    def handles(self) -> list[str]:
        rows: list[StorageKeyRow | WrapKeyRow] = [*self.storage, *self.wrap]
        return [keystone.handle_of(self.pointer), *(row.handle for row in rows)]


def move(server: Server, kms: StrPath | None) -> Moved:
    """Move to the vault that the file `kms` describes, or with None to `vault.json`."""
    target, folder = Path(kms).absolute() if kms else None, server.path / pending.FOLDER
    files.make_directory(folder)
    files.give_to_owner(folder)
    with Locked(folder) as locked:
        try:
            locked.remove()  # Only the draft that a crash may have left.
            moved = _settle(server, locked)
            server.directory.follow_move()
            if _resolved(target) == _resolved(server.directory.kms):
                return moved
            try:
                _switch(server, locked, target)
            except SkaError:
                # If this fails too, the record stays for the next run.
                with suppress(SkaError):
                    _settle(server, locked)
                raise
            return _settle(server, locked)
        finally:
            with suppress(OSError):
                folder.rmdir()


def _switch(server: Server, folder: Locked, kms: Path | None) -> None:
    path, store, now = server.path, server.directory.store, server.directory.now()
    _edited_settings(path, kms)
    checks.check_vault(server.directory)
    if not kms and os.path.lexists(path / embedded.FILE):
        raise InputError(f"{path / embedded.FILE} exists and is not in use; move it away")
    source = server.directory.vault
    with closing(directory.open_vault(path, structs.replace(server.config, kms=kms))) as target:
        old = store.transact(_Keys.read)
        for row in old.wrap:
            target.check(row.kem)
        portable = isinstance(source, LocalVault)
        if not portable:
            with store.reading() as records:
                _check_no_invites(records, now)
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
        name = f"moved-{stamp}-{os.urandom(2).hex()}.backup"
        record = Move(End(server.directory.kms, old.handles), End(kms), name)
        record.write(folder)
        if isinstance(target, embedded.EmbeddedVault):
            target.create()
        copier = _Copier(source, target, record, folder)
        storage = [copier.storage_key(row) for row in old.storage]
        if portable:
            wrap = [copier.wrap_key(row) for row in old.wrap]
        else:
            wrap = [copier.new_wrap_key(row.kem) for row in old.wrap if row.retired is None]
        new = _Keys(copier.keystone(old.pointer, path), storage, wrap)

    def commit(records: Records) -> None:
        if _Keys.read(records) != old:
            raise Unavailable("the vault's keys changed during the move; run the command again")
        if not portable:
            _check_no_invites(records, now)
        for before, after in zip(old.storage, new.storage, strict=True):
            records.storage_keys.rows.replace(before, after)
        for row in old.wrap:
            records.wrap_keys.rows.remove(row)
        records.wrap_keys.rows.add(*new.wrap)
        meta = records.decisions.meta()
        records.decisions.change_meta(meta, meta._replace(keystone=new.pointer))
        records.audit.add(now, "vault moved", "", f"to {kms or embedded.FILE}")

    # A restore holds this lock too, and looks for a move once it has it.
    with Locked(path):
        store.decide(commit)


class _Copier:
    """It notes each key that it makes, and proves that each copy opens."""

    def __init__(self, source: Vault, target: Vault, record: Move, folder: Locked) -> None:
        self._source, self._target, self._record, self._folder = source, target, record, folder

    def storage_key(self, row: StorageKeyRow) -> StorageKeyRow:
        if not (key := self._release(row.handle, row.protected, row.retired)):
            return row
        handle, protected = self._target.protect(key)
        self._note(handle)
        if self._target.release(handle, protected) != key:
            raise _unfaithful()
        return row._replace(handle=handle, protected=protected)

    def wrap_key(self, row: WrapKeyRow) -> WrapKeyRow:
        if not (key := self._release(row.handle, b"", row.retired)):
            return row
        self._note(handle := self._target.import_wrap_key(row.kem, key))
        checks.check_wrap_keys(self._target, [WrapKey(row.kem, row.public)], {row.kem: handle})
        return row._replace(handle=handle)

    def new_wrap_key(self, kem: str) -> WrapKeyRow:
        handle, public = self._target.create_wrap_key(kem)
        self._note(handle)
        return WrapKeyRow(WrapKey(kem, public).id, kem, handle, None, public)

    def keystone(self, pointer: bytes, path: Path) -> bytes:
        key = directory.check_key(path)
        made = Keystone.make(self._target, key, Keystone.release(self._source, key, pointer).secret)
        self._record.pointer = made.pointer
        self._note(made.handle)
        if Keystone.release(self._target, key, made.pointer) != made:
            raise _unfaithful()
        return made.pointer

    def _release(self, handle: str, protected: bytes, retired: int | None) -> Secret | None:
        try:
            return self._source.release(handle, protected)
        except KeyLost:
            if retired is None:
                raise
        # Its erasure was cut short, and the server's upkeep will drop the row.
        return None

    def _note(self, handle: str) -> None:
        self._record.target.handles.append(handle)
        self._record.write(self._folder)


def _settle(server: Server, folder: Locked) -> Moved:
    """Finish the recorded move if the store has switched, and else undo it."""
    if not (record := pending.read(server.path)):
        return Moved(0, None)
    listed = set(server.directory.store.transact(_Keys.read).handles)
    unused, moved = record.target, Moved(0, None)
    try:
        if listed & set(record.target.handles) or server.directory.kms == record.target.kms:
            unused, moved = record.source, Moved(len(record.target.handles), _adopt(server, record))
        if not unused.kms:
            with Locked(server.path) as locked:
                # What a killed write left holds keys too.
                locked.remove(*filter(locked.has, [embedded.FILE]))
        elif unused.handles:
            with closing(kinds.open_vault(server.path, unused.kms)) as vault:
                for handle in set(unused.handles) - listed:
                    vault.destroy(handle)
    except SkaError as error:
        raise type(error)(
            f"the move to {record.target.kms or embedded.FILE} is unfinished, so run "
            f"`ska vault move` again once this is mended: {error}"
        ) from None
    folder.remove(pending.FILE)
    return moved


def _adopt(server: Server, record: Move) -> str:
    """Make the directory say what the store does, and prove that the target is enough."""
    with Locked(server.path) as locked:
        locked.replace({config.FILE: _edited_settings(server.path, record.target.kms)})
    keystone.write_note(server.path, server.directory.release_keystone().note)
    checks.check_vault(server.directory)
    # Once the store is lost, no earlier backup opens without the source.
    if not (file := server.path / record.backup).exists():
        backup.write(server, file)
        files.give_to_owner(file)
    return str(file)


def _edited_settings(path: Path, kms: Path | None) -> bytes:
    """Return `ska.toml` with one line changed."""

    def parse(text: str) -> dict[str, object]:
        return tomllib.loads(text.removeprefix("\ufeff").translate(settings.PLAIN))

    config.load(path)
    text, line = (path / config.FILE).read_bytes().decode(), config.kms_line(kms)
    mark, body = ("\ufeff", text[1:]) if text.startswith("\ufeff") else ("", text)
    found = _SETTING.search(body) or _EXAMPLE.search(body)
    start, end = found.span() if found else (0, 0)
    edited = mark + body[:start] + line + ("" if found else "\n") + body[end:]
    with suppress(ValueError):
        if {"kms": None} | parse(edited) == parse(text) | {"kms": kms and str(kms)}:
            return edited.encode()
    raise ConfigError(
        f"cannot change `kms` in {path / config.FILE}; write it on one line, above any [section]"
    )


def _check_no_invites(records: Records, now: int) -> None:
    if count := records.devices.count_open_invites(now):
        raise InputError(
            f"wrap keys cannot leave Cosmian KMS, so the move replaces them, and "
            f"{count} open invites or tokens need the old ones; use or revoke those first"
        )


def _resolved(kms: Path | None) -> Path | None:
    return kms and kms.resolve()


def _unfaithful() -> KeyLost:
    return KeyLost("the new vault gave back another key than it was given; check it, and its log")
