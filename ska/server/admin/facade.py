"""The library's `Server`: what an operator can do. All of it is safe while `ska serve` runs."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from ska.common import batches
from ska.common.clock import SYSTEM, Clock
from ska.common.files import StrPath
from ska.errors import KeyUnavailable, Refused, Unavailable
from ska.protocol import identity, names, rejoin, tree
from ska.protocol.reasons import Reason
from ska.protocol.scheme import Terms
from ska.protocol.tree import Link, SessionKey
from ska.server.admin import confirming, revoking
from ska.server.directory import Directory
from ska.server.service.door import HALTED
from ska.server.store.records import Records
from ska.server.store.rows import ACTIVE, INVITED, THE_SERVER, DeviceRow, RejoinRow


class Invited(NamedTuple):
    name: str
    file: str
    expires_at: int


class DeviceInfo(NamedTuple):
    name: str
    status: str
    """invited, expired, active, suspended, revoked, damaged, or waiting to rejoin."""
    scheme: str = ""
    groups: Sequence[str] = ()
    fingerprint: str | None = None
    invited_at: int | None = None
    keyed_at: int | None = None
    seen_at: int | None = None
    note: str | None = None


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
        """`devices`, without holding them all in memory. Requests to rejoin come first."""
        now = self.directory.now()
        with self._store.reading() as records:
            waiting = set()
            for request in records.rejoins.each():
                waiting.add(request.device)
                yield _describe_request(records, request)
            for found in records.devices.by_name():
                if not found.sound:
                    yield DeviceInfo(records.devices.name_of(found), "damaged")
                elif found.row.status == ACTIVE or found.row.id not in waiting:
                    yield _describe(found.row, now)

    def waiting(self) -> list[DeviceInfo]:
        """List the requests to rejoin."""
        with self._store.reading() as records:
            return [_describe_request(records, each) for each in records.rejoins.each()]

    def is_halted(self) -> bool:
        """Whether the store went back in time, so that the server waits for `restore.confirm`."""
        with self._store.reading() as records:
            return bool(records.decisions.meta().halted)

    def revoke(self, name: str) -> None:
        """Refuse a device, or its invite, from now on. The name is then free again."""
        revoking.revoke(self.directory, names.normalise(name))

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
            if records.decisions.meta().halted:
                raise Unavailable(HALTED)
            device = records.devices.named(peer)
            if device is None or device.status != ACTIVE:
                raise Refused(
                    Reason.UNKNOWN_PEER, f"{peer} is not an active device; see `ska devices`"
                )
            stored, links = records.links, {}
            rows = {}
            for link_id in sorted({key_id.link for key_id in ids}):
                row = stored.rows.get(device.id, THE_SERVER, link_id)
                if not row or row.expires <= self.directory.now():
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
            f"{peer} has no live link to the server for that key id: the link has expired, a "
            "restore has voided it, or the id is for another peer; ask for a new key"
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


def _describe_request(records: Records, request: RejoinRow) -> DeviceInfo:
    stored = records.devices.sound(request.device)
    if len(records.rejoins.of(request.device)) > 1:
        why = "several homes ask, so confirm one by name and code"
    elif confirming.is_routine(request, stored):
        why = "it rekeyed since the store's record"
    elif stored and stored.keyed:
        why = "its home is stale or a copy, so confirm it by name"
    else:
        why = "the store has no record of it, so confirm it by name"
    return DeviceInfo(
        request.name,
        "waiting",
        Terms.decode(request.terms).scheme.name,
        request.group_names.split(),
        identity.fingerprint(request.identity).hex(),
        seen_at=request.asked,
        note=f"request {rejoin.code(request.request)}: {why}",
    )
