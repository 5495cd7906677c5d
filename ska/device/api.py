"""The library's `Device`.

A key on a live link takes one read and one durable write. All that the network needs is
imported only when a call is due.
"""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, BinaryIO, Self

from ska.common import batches
from ska.common.clock import SYSTEM, Clock
from ska.common.files import LockHeld, StrPath
from ska.device.home.folder import Home, links_change
from ska.device.home.links import Links
from ska.device.transport import Transport
from ska.errors import InputError, KeyUnavailable, ProtocolError, Refused, Unavailable
from ska.protocol import names, tree
from ska.protocol.keyid import KeyId
from ska.protocol.names import SERVER
from ska.protocol.observer import NOBODY, SESSION_KEY, Observer
from ska.protocol.reasons import Reason
from ska.protocol.tree import SessionKey

if TYPE_CHECKING:
    from ska.device.calls import Caller
    from ska.device.status import Peer, Status

DEFAULT_TIMEOUT = 60.0
# While a link is still live, an absent server costs this long a wait, and this seldom.
_RENEWAL_TIMEOUT = 2.0
_RENEWAL_PAUSE = 30.0
_ATTEMPTS = 3


class Device:
    """An enrolled device. Any number of threads and processes may share one home."""

    def __init__(
        self, home: Home, observer: Observer, timeout: float, transport: Transport | None
    ) -> None:
        self.name = home.name()
        self.home = home.path
        self.clock = home.clock
        self._home = home
        self._transport = transport
        self._observer = observer
        self._timeout = timeout
        self._callers: dict[int, Caller] = {}

    @classmethod
    def open(
        cls,
        home: StrPath,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        observer: Observer = NOBODY,
        clock: Clock = SYSTEM,
        transport: Transport | None = None,
    ) -> Self:
        """Open a home. `timeout` is how many seconds to keep trying a slow or busy server.

        Without a `transport`, messages go to the URLs that the home holds.
        """
        return cls(Home(home, clock, timeout), observer, timeout, transport)

    @classmethod
    def enroll(
        cls,
        invite_path: "StrPath | BinaryIO",
        home: StrPath,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        observer: Observer = NOBODY,
        clock: Clock = SYSTEM,
        transport: Transport | None = None,
    ) -> Self:
        """Enrol in a new home. If this fails, it is safe to call again with the same invite."""
        from ska.device import enrolment, invites

        enrolment.enrol(
            invites.read(invite_path), Home(home, clock, timeout), observer, timeout, transport
        )
        return cls(Home(home, clock, timeout), observer, timeout, transport)

    def session(self, peer: str | None = None, *, bits: int = 256) -> SessionKey:
        """Issue a key shared with `peer`, or with the server."""
        return self.sessions(peer, 1, bits=bits)[0]

    def sessions(
        self, peer: str | None, count: int, *, bits: int = 256, renew: bool = True
    ) -> list[SessionKey]:
        """Issue `count` keys, all or none, with one durable write.

        Without `renew`, a link serves past its half-life: for a caller that runs `renew` itself.
        """
        peer = self._peer(peer)
        batches.check_count(count)
        length = batches.key_length(bits)
        for attempt in range(_ATTEMPTS):
            with self._observer.stage(SESSION_KEY), self._home.files() as files:
                now = self.clock.now()
                links = files.live_links(peer, now)
                link = _usable(links, count)
                if link and (attempt or not renew or not links.is_due(now)):
                    link, keys = link.issue(peer, count, length, os.urandom)
                    files.save(links_change(peer, links._replace(outgoing=link)))
                    return keys
            self._renew(peer, count, urgent=link is None)
        raise Refused(
            Reason.CLOCK, "each new link has expired by this device's clock; set the clock by NTP"
        )

    def collect(self, peer: str, key_id: object) -> SessionKey:
        """Collect, once, the key that `peer` issued under `key_id`."""
        return self.collect_many(peer, [key_id])[0]

    def collect_many(self, peer: str, key_ids: Iterable[object]) -> list[SessionKey]:
        """Collect keys in any order, all or none, with one durable write."""
        peer = self._peer(peer)
        if peer == SERVER:
            raise InputError(
                "the server issues no keys; name the issuing device with --peer, "
                "or collect on the server with --dir"
            )
        ids = batches.parse_ids(key_ids)
        keys = self._collect(peer, ids)
        if keys is None:
            caller = self._caller()
            with caller.turn(self._timeout):
                with self._home.files() as files:
                    missing = {key_id.link for key_id in ids} - files.links(peer).incoming.keys()
                for link_id in missing:
                    caller.fetch(peer, link_id)
            keys = self._collect(peer, ids)
        if keys is None:
            raise _expired(peer)
        return keys

    def renew(self, peer: str | None = None) -> None:
        """Open a link to `peer` if one is missing or due, so that issuing need not wait."""
        peer = self._peer(peer)
        with self._home.files() as files:
            now = self.clock.now()
            links = files.live_links(peer, now)
        link = _usable(links, 1)
        if not link or links.is_due(now):
            self._renew(peer, 1, urgent=link is None)

    def rekey(self) -> None:
        """Replace the chain, and the links that this device issues on."""
        caller = self._caller()
        with caller.turn(self._timeout):
            caller.rekey()

    def status(self) -> "Status":
        from ska.device import status

        return status.status(self._home)

    def peers(self) -> "list[Peer]":
        """List the pinned peers, and purge every expired link."""
        from ska.device import status

        return status.listing(self._home)

    def repin(self, peer: str, fingerprint: str) -> None:
        """Pin `peer` to the keys that the server holds, if they have this fingerprint."""
        from ska.device import status

        peer, expected = self._peer(peer), status.read_fingerprint(fingerprint)
        caller = self._caller()
        with caller.turn(self._timeout):
            status.repin(self._home, peer, caller.lookup(peer), expected)

    def close(self) -> None:
        """Drop the connection to the server, if one is open."""
        if caller := self._callers.pop(os.getpid(), None):
            caller.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Device {self.name} in {self.home}>"

    def _peer(self, peer: str | None) -> str:
        name = SERVER if peer is None else names.normalise(peer)
        if name == self.name:
            raise InputError(f"{name} is this device; name the other end as the peer")
        return name

    def _caller(self) -> "Caller":
        # One for each process: a forked child must not speak on its parent's connection.
        if os.getpid() not in self._callers:
            from ska.device.calls import Caller

            self._callers.setdefault(
                os.getpid(), Caller(self._home, self._observer, self._transport)
            )
        return self._callers[os.getpid()]

    def _collect(self, peer: str, ids: list[KeyId]) -> list[SessionKey] | None:
        """Return None if a link has yet to be fetched."""
        wanted = {key_id.link for key_id in ids}
        with self._observer.stage(SESSION_KEY), self._home.files() as files:
            held = files.links(peer)
            links = held.without_expired(self.clock.now())
            if wanted <= links.incoming.keys():
                changed, keys = tree.collect_across(links.incoming, peer, ids)
                files.save(links_change(peer, links._replace(incoming=links.incoming | changed)))
                return keys
            if links is not held:
                files.save(links_change(peer, links))
            if wanted <= held.incoming.keys():
                raise _expired(peer)
            return None

    def _renew(self, peer: str, count: int, *, urgent: bool) -> None:
        """Open a new link. Unless `urgent`, the old one is live and may serve a while longer."""
        caller = self._caller()
        try:
            with caller.turn(self._timeout if urgent else _RENEWAL_TIMEOUT, wait=urgent):
                with self._home.files() as files:
                    now = self.clock.now()
                    links = files.live_links(peer, now)
                link = _usable(links, count)
                if not link or links.is_due(now):
                    caller.open_link(peer)
        except LockHeld:
            if urgent:
                raise
        except (Unavailable, ProtocolError, Refused) as error:
            # An authentic no, such as a revocation, ends the old link too.
            final = isinstance(error, Refused) and error.reason is not Reason.CLOCK
            with self._home.files() as files:
                links = files.links(peer)
                if links.outgoing:
                    later = links._replace(renew_at=self.clock.now() + _RENEWAL_PAUSE)
                    files.save(
                        links_change(peer, later._replace(outgoing=None) if final else later)
                    )
            if final or urgent:
                raise


def _usable(links: Links, count: int) -> tree.Link | None:
    return links.outgoing if links.outgoing and links.outgoing.unissued >= count else None


def _expired(peer: str) -> KeyUnavailable:
    return KeyUnavailable(f"that key has expired; ask {peer} for a new one")
