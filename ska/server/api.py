"""The operator's side of the key server. All of it is safe while `ska serve` runs."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple, Self

from ska import batches
from ska.errors import InputError, KeyUnavailable, Refused, Unavailable
from ska.files import StrPath
from ska.protocol import names, tree
from ska.protocol.scheme import Terms
from ska.protocol.tree import Link, SessionKey
from ska.server import config, directory, schema
from ska.server.store import THE_SERVER, LostRace, Records, Store


class Invited(NamedTuple):
    name: str
    file: str
    expires_at: int


class DeviceInfo(NamedTuple):
    name: str
    status: str
    """invited, expired, active, suspended or revoked."""
    scheme: str
    groups: list[str]
    fingerprint: str | None
    invited_at: int
    keyed_at: int | None
    seen_at: int | None


class Event(NamedTuple):
    at: int
    event: str
    device: str
    detail: str
    times: int


class Server:
    """An open server directory. Threads may share it."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).absolute()
        self.config = config.load(self.path)
        with ExitStack() as stack:
            self.vault = stack.enter_context(closing(directory.open_vault(self.path, self.config)))
            database = stack.enter_context(closing(directory.open_database(self.path, self.config)))
            self.store = Store(database, self.vault)
            self._resources = stack.pop_all()

    @classmethod
    def open(cls, path: StrPath) -> Self:
        return cls(path)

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
    ) -> Self:
        """Make a new server. Existing keys are never overwritten."""
        kms_file = Path(kms).absolute() if kms else None
        listed = [urls] if isinstance(urls, str) else urls
        directory.create(Path(path).absolute(), listed, profile, allow_classic, kms_file, database)
        return cls(path)

    def invite(
        self, name: str, file: StrPath, *, scheme: str | None = None, groups: Iterable[str] = ()
    ) -> Invited:
        return self.invite_many({name: file}, scheme=scheme, groups=groups)[0]

    def invite_many(
        self, files: Mapping[str, StrPath], *, scheme: str | None = None, groups: Iterable[str] = ()
    ) -> list[Invited]:
        """Write an invite for each name to its file, all or none."""
        from ska.server import invites

        groups = [groups] if isinstance(groups, str) else groups
        made = invites.create(self.path, self.config, self.store, self.vault, files, scheme, groups)
        pairs = zip(made, files.values(), strict=True)
        return [Invited(name, str(file), expires) for (name, expires), file in pairs]

    def devices(self) -> list[DeviceInfo]:
        now = time.time()
        with self.store.database.reading() as cursor:
            rows = cursor.query(
                "SELECT name, status, invite_expires, terms, group_names, fingerprint, invited,"
                " keyed, seen FROM devices ORDER BY name, invited, status DESC"
            )
        return [
            DeviceInfo(
                name,
                "expired" if status == schema.INVITED and expires <= now else status,
                Terms.decode(terms).scheme.name,
                groups.split(),
                fingerprint.hex() or None,
                *times,
            )
            for name, status, expires, terms, groups, fingerprint, *times in rows
        ]

    def revoke(self, name: str) -> None:
        """Refuse a device, or its invite, from now on. The name is then free again."""
        name = names.normalise(name)
        # Calls go on while the vault is away, so the refusal must not wait for it.
        with self.store.writing() as records:
            device_id = records.shut_out(name)
            if device_id is None:
                raise InputError(f"{name} is unknown or already revoked; see `ska devices`")
            records.audit(int(time.time()), "revoked", name)
        with suppress(Unavailable, LostRace):
            self.store.unlock()
            with self.store.writing() as records:
                if record := records.device(device_id):
                    records.revoke(record)

    def audit(self, last: int = 1000, device: str | None = None) -> list[Event]:
        """Return the latest events, oldest first."""
        where, about = ("WHERE device = ?", [names.normalise(device)]) if device else ("", [])
        sql = f"SELECT at, event, device, detail, times FROM audit {where} ORDER BY id DESC LIMIT ?"
        with self.store.database.reading() as cursor:
            return [Event(*row) for row in reversed(cursor.query(sql, *about, last))]

    def collect(self, peer: str, key_id: object) -> SessionKey:
        """Collect, once, a key that the device `peer` shares with the server."""
        return self.collect_many(peer, [key_id])[0]

    def collect_many(self, peer: str, key_ids: Iterable[object]) -> list[SessionKey]:
        peer, ids = names.normalise(peer), batches.parse_ids(key_ids)

        def collect(records: Records) -> list[SessionKey] | None:
            record = records.named(peer)
            if record is None or record.status != schema.ACTIVE:
                raise Refused("unknown peer", f"{peer} is not an active device; see `ska devices`")
            stored, links = {}, {}
            for link_id in sorted({key_id.link for key_id in ids}):
                found = records.link((record.id, THE_SERVER, link_id))
                if found is None or found.expires <= time.time():
                    records.drop_link((record.id, THE_SERVER, link_id))
                    return None
                stored[link_id] = found
                links[link_id] = Link(link_id, 0, found.expires, found.secrets[0])
            changed, keys = tree.collect_across(links, peer, ids)
            for link_id, old in stored.items():
                records.replace_link((record.id, THE_SERVER, link_id), old, changed[link_id].nodes)
            return keys

        self.store.unlock()
        if keys := self.store.transact(collect):
            return keys
        raise KeyUnavailable(
            f"{peer} has no live link to the server for that key id; it is mistyped, expired or "
            "for another peer, so check it or ask for a new key"
        )

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
