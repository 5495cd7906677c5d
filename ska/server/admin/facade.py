"""The library's `Server`: what an operator can do. All of it is safe while `ska serve` runs."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from ska.common import batches
from ska.common.clock import SYSTEM, Clock
from ska.common.files import StrPath
from ska.common.operator.commands import Operator
from ska.errors import KeyUnavailable, Refused, Unavailable
from ska.protocol import names, tree
from ska.protocol.reasons import Reason
from ska.protocol.tree import Link, SessionKey
from ska.server.admin.local import Local
from ska.server.directory import Directory
from ska.server.store.decisions import HALTED
from ska.server.store.records import Records
from ska.server.store.rows import ACTIVE, THE_SERVER


class Server(Operator):
    """Threads may share it. `authority` names the file of the authority's key."""

    def __init__(
        self, directory: Directory, authority: StrPath | None, passphrase: str | None
    ) -> None:
        super().__init__(Local(directory), authority, passphrase)
        self.directory = directory
        self.path = directory.path
        self.config = directory.config
        self._store = directory.store

    @classmethod
    def open(
        cls,
        path: StrPath,
        *,
        authority: StrPath | None = None,
        passphrase: str | None = None,
        clock: Clock = SYSTEM,
    ) -> Self:
        return cls(Directory(path, clock), authority, passphrase)

    @classmethod
    def init(
        cls,
        path: StrPath,
        urls: str | Sequence[str],
        *,
        listen: str | None = None,
        proxy_ca: StrPath | None = None,
        profile: str = "default",
        allow_classic: bool = False,
        kms: StrPath | None = None,
        database: str | None = None,
        authority: StrPath | None = None,
        clock: Clock = SYSTEM,
    ) -> Self:
        """Make a new server. Existing keys are never overwritten."""
        from ska.server.admin import creation

        kms_file = Path(kms).absolute() if kms else None
        listed, now = [urls] if isinstance(urls, str) else urls, int(clock.now())
        creation.create(
            Path(path).absolute(),
            listed,
            profile,
            allow_classic,
            kms_file,
            database,
            authority,
            now,
            listen,
            proxy_ca,
        )
        return cls.open(path, authority=authority, clock=clock)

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
