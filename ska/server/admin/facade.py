"""The library's `Server`: what an operator can do. All of it is safe while `ska serve` runs."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from ska.common import batches
from ska.common.clock import SYSTEM, Clock
from ska.common.files import StrPath
from ska.errors import InputError, KeyUnavailable, Refused, Unavailable
from ska.protocol import names, tree
from ska.protocol.reasons import Reason
from ska.protocol.tree import Link, SessionKey
from ska.server.directory import Directory
from ska.server.store.records import Records
from ska.server.store.rows import ACTIVE, INVITED, REVOKED, THE_SERVER, DeviceRow
from ska.server.store.tables import DamagedRecord


class Invited(NamedTuple):
    name: str
    file: str
    expires_at: int


class DeviceInfo(NamedTuple):
    name: str
    status: str
    """invited, expired, active, suspended, revoked or damaged."""
    scheme: str
    groups: list[str]
    fingerprint: str | None
    invited_at: int | None
    keyed_at: int | None
    seen_at: int | None


class Event(NamedTuple):
    at: int
    event: str
    device: str
    detail: str
    times: int


class Server:
    """Threads may share it."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.path = directory.path
        self.config = directory.config
        self._store = directory.store

    @classmethod
    def open(cls, path: StrPath, *, clock: Clock = SYSTEM) -> Self:
        return cls(Directory(path, clock))

    @classmethod
    def init(
        cls,
        path: StrPath,
        urls: str | Sequence[str],
        *,
        profile: str = "default",
        allow_classic: bool = False,
        kms: StrPath | None = None,
        database: str | None = None,
        clock: Clock = SYSTEM,
    ) -> Self:
        """Make a new server. Existing keys are never overwritten."""
        from ska.server.admin import creation

        kms_file = Path(kms).absolute() if kms else None
        listed, now = [urls] if isinstance(urls, str) else urls, int(clock.now())
        creation.create(
            Path(path).absolute(), listed, profile, allow_classic, kms_file, database, now
        )
        return cls.open(path, clock=clock)

    def invite(
        self,
        name: str,
        file: StrPath | BinaryIO,
        *,
        scheme: str | None = None,
        groups: Iterable[str] = (),
    ) -> Invited:
        return self.invite_many({name: file}, scheme=scheme, groups=groups)[0]

    def invite_many(
        self,
        files: Mapping[str, StrPath | BinaryIO],
        *,
        scheme: str | None = None,
        groups: Iterable[str] = (),
    ) -> list[Invited]:
        """Write an invite for each name to its path or stream, all or none."""
        from ska.server.admin import invites

        groups = [groups] if isinstance(groups, str) else groups
        made = invites.create(self.directory, files, scheme, groups)
        paths = (str(at) if isinstance(at, str | os.PathLike) else "-" for at in files.values())
        return [Invited(name, path, end) for (name, end), path in zip(made, paths, strict=True)]

    def devices(self) -> list[DeviceInfo]:
        return list(self.each_device())

    def each_device(self) -> Iterator[DeviceInfo]:
        """`devices`, without holding them all in memory."""
        now = self.directory.now()
        with self._store.reading() as records:
            for found in records.devices.by_name():
                if found.sound:
                    yield _describe(found.row, now)
                else:
                    name = records.devices.name_of(found)
                    yield DeviceInfo(name, "damaged", "", [], None, None, None, None)

    def revoke(self, name: str) -> None:
        """Refuse a device, or its invite, from now on. The name is then free again."""
        name, now = names.normalise(name), self.directory.now()

        def refuse(records: Records) -> list[DeviceRow]:
            holder = None
            with suppress(DamagedRecord):
                holder = records.devices.named(name, lock=True)
            if holder:
                refused = [records.devices.rows.replace(holder, holder._replace(status=REVOKED))]
            elif not (refused := records.devices.revoke_damaged(name, now)):
                raise InputError(f"{name} is unknown or already revoked; see `ska devices`")
            records.audit.add(now, "revoked", name)
            return refused

        def erase(records: Records) -> None:
            for row in refused:
                if current := records.devices.get(row.id):
                    records.revoke(current)

        # Calls go on while the vault is away, so the refusal must not wait for it.
        refused = self._store.decide(refuse)
        with suppress(Unavailable):
            self._store.unlock()
            self._store.decide(erase)

    def audit(self, last: int = 1000, device: str | None = None) -> list[Event]:
        """Return the latest events, oldest first."""
        return list(self.each_event(last, device))

    def each_event(self, last: int | None = None, device: str | None = None) -> Iterator[Event]:
        """`audit`, without holding them all in memory."""
        device = names.normalise(device) if device else None
        with self._store.reading() as records:
            for page in records.audit.pages(last, device):
                yield from (Event(*row[1:5], row.times) for row in page)

    def collect(self, peer: str, key_id: object) -> SessionKey:
        """Collect, once, a key that the device `peer` shares with the server."""
        return self.collect_many(peer, [key_id])[0]

    def collect_many(self, peer: str, key_ids: Iterable[object]) -> list[SessionKey]:
        peer, ids = names.normalise(peer), batches.parse_ids(key_ids)

        def collect(records: Records) -> list[SessionKey] | None:
            device = records.devices.named(peer)
            if device is None or device.status != ACTIVE:
                raise Refused(
                    Reason.UNKNOWN_PEER, f"{peer} is not an active device; see `ska devices`"
                )
            stored, links = records.links, {}
            rows = {}
            for link_id in sorted({key_id.link for key_id in ids}):
                if not (row := stored.rows.get(device.id, THE_SERVER, link_id)):
                    return None
                if row.expires <= self.directory.now():
                    stored.rows.remove(row)
                    return None
                rows[link_id] = row
                links[link_id] = Link(link_id, 0, row.expires, stored.secrets(row)[0])
            changed, keys = tree.collect_across(links, peer, ids)
            for link_id, row in rows.items():
                stored.rows.replace(row, stored.holding(row, changed[link_id].nodes))
            return keys

        self._store.unlock()
        if keys := self._store.decide(collect):
            return keys
        raise KeyUnavailable(
            f"{peer} has no live link to the server for that key id; it is mistyped, expired or "
            "for another peer, so check it or ask for a new key"
        )

    def close(self) -> None:
        self.directory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _describe(row: DeviceRow, now: int) -> DeviceInfo:
    return DeviceInfo(
        row.name,
        "expired" if row.status == INVITED and row.invite_expires <= now else row.status,
        row.read_terms().scheme.name if row.terms else "",
        row.group_names.split(),
        row.fingerprint.hex() or None,
        row.invited,
        row.keyed,
        row.seen,
    )
