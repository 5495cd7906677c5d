"""The library's `Device`.

A key on a live link takes two reads and one durable write. All that the network needs is
imported only when a call is due.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self

from ska.common import batches
from ska.common.clock import SYSTEM, Clock
from ska.common.files import LockHeld, StrPath
from ska.device import refusals
from ska.device.home.contact import RETRY_SECONDS, Moment, sync_period
from ska.device.home.folder import Files, Home, links_change
from ska.device.home.links import Links
from ska.device.home.state import State
from ska.device.transport import Transport
from ska.errors import (
    InputError,
    KeyUnavailable,
    OtherLiboqs,
    ProtocolError,
    Refused,
    SkaError,
    Unavailable,
)
from ska.protocol import labels, names, tree
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import combine
from ska.protocol.keyid import KeyId
from ska.protocol.names import SERVER
from ska.protocol.observer import NOBODY, SESSION_KEY, Observer
from ska.protocol.reasons import Reason
from ska.protocol.sync import Output
from ska.protocol.tree import Link, SessionKey

if TYPE_CHECKING:
    from ska.device.calls import Caller
    from ska.device.claiming import Outcome
    from ska.device.courier import Detour
    from ska.device.status import Peer, Status
    from ska.protocol.claims import Claim

DEFAULT_TIMEOUT = 60.0
REKEY_SECONDS = 86_400.0
# While a link is live, an absent server costs a key request this long a wait.
_BRIEF_SECONDS = 2.0
_ATTEMPTS = 3


class Synced(NamedTuple):
    peers: list[str]
    """Those whose links may have changed."""
    problems: list[str]
    """What failed with one peer, or in the rekey, and held up nothing else."""


class _View(NamedTuple):
    state: State
    links: Links
    now: Moment


class Device:
    """An enrolled device. Any number of threads and processes may share one home."""

    def __init__(
        self,
        home: Home,
        observer: Observer,
        timeout: float,
        transport: Transport | None,
    ) -> None:
        self.name = home.name()
        self.home = home.path
        self.clock = home.clock
        self.rekey_every = REKEY_SECONDS
        """Seconds between scheduled rekeys."""
        self.is_new = False
        """Whether `enroll` has just enrolled it, and did not find it enrolled."""
        self._home = home
        self._transport = transport
        self._observer = observer
        self._timeout = timeout
        self._callers: dict[int, Caller] = {}
        self._gave_up: dict[str, Moment] = {}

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
        invite_path: StrPath | BinaryIO,
        home: StrPath,
        *,
        name: str | None = None,
        wait: float = 0,
        url: str | None = None,
        proxy_ca: StrPath | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        observer: Observer = NOBODY,
        clock: Clock = SYSTEM,
        transport: Transport | None = None,
    ) -> Self:
        """Enrol with an invite or a token. It is always safe to call again with the same one.

        `name` is for a token. For `wait` seconds, a server that does not answer is tried again.
        `url` and `proxy_ca` are as in `sync`.
        """
        from ska.device import enrolment, invites

        opened = Home(home, clock, timeout)
        way = enrolment.Way(observer, timeout, wait, transport, _detour(url, proxy_ca))
        is_new = enrolment.enrol(invites.read(invite_path), name, opened, way)
        device = cls(opened, observer, timeout, transport)
        device.is_new = is_new
        return device

    def session(self, peer: str | None = None, *, bits: int = 256) -> SessionKey:
        """Issue a key shared with `peer`, or with the server."""
        return self.sessions(peer, 1, bits=bits)[0]

    def sessions(
        self, peer: str | None, count: int, *, bits: int = 256, renew: bool = True
    ) -> list[SessionKey]:
        """Issue `count` keys, all or none, with one durable write.

        Without `renew`, a link serves when it is due too: for a caller that runs `renew` itself.
        """
        peer = self._peer(peer)
        batches.check_count(count)
        length = batches.key_length(bits)
        may_sync = True
        for _ in range(_ATTEMPTS + 1):
            with self._observer.stage(SESSION_KEY), self._home.files() as files:
                view = self._view(files, peer)
                state, held, now = view
                must_sync = may_sync and self._must_sync(view)
                if not must_sync:
                    _check_allowed(view, peer)
                    cut_off = bool(state.contact.failure)
                    chosen = held.for_issuing(count, now, cut_off=cut_off)
                    if (
                        chosen
                        and (old := chosen.outgoing)
                        and not (renew and self._is_due(view, peer))
                    ):
                        link, keys = old.link.issue(peer, count, length, os.urandom)
                        outgoing = old._replace(nodes=link.nodes)
                        files.save(links_change(peer, chosen._replace(outgoing=outgoing)))
                        return keys
            may_sync = False
            if must_sync:
                self._sync_first(peer)
            else:
                self._renew(peer, count, urgent=not chosen)
                renew = False
        raise refusals.explain(Reason.CLOCK, peer)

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
        if keys := self._collect(peer, ids, may_sync=True):
            return keys
        with self._home.files() as files:
            view = self._view(files, peer)
        problems = self._sync_first(peer) if self._must_sync(view) else []
        if keys := self._collect(peer, ids):
            return keys
        for problem in problems:
            # The sync has used the offer up, so a fetch would only say that there is none.
            if isinstance(problem, OtherLiboqs):
                raise problem
        from ska.device import linking

        caller = self._caller()
        with caller.turn(self._timeout):
            for link_id in sorted({key_id.link for key_id in ids}):
                linking.fetch(caller, peer, link_id)
        if keys := self._collect(peer, ids):
            return keys
        raise refusals.explain(Reason.UNKNOWN_LINK, peer)

    def renew(self, peer: str | None = None, *, insist: bool = False) -> None:
        """Open a link to `peer` if one is missing or due, so that issuing need not wait.

        While the old link is live, a failure is raised only with `insist`.
        """
        peer = self._peer(peer)
        with self._home.files() as files:
            view = self._view(files, peer)
        if self._must_sync(view):
            self._sync_first(peer)
            with self._home.files() as files:
                view = self._view(files, peer)
        _check_allowed(view, peer)
        usable = view.links.for_issuing(1, view.now, cut_off=False)
        if not usable or self._is_due(view, peer):
            self._renew(peer, 1, urgent=insist or not usable)

    def link(self, peer: str | None = None) -> Link | None:
        """Return the link on which the next key would be issued, with no call to the server.

        Raise `Refused` if the server has ended or paused this device's links with `peer`.
        """
        peer = self._peer(peer)
        with self._home.files() as files:
            view = self._view(files, peer)
        _check_allowed(view, peer)
        chosen = view.links.for_issuing(1, view.now, cut_off=bool(view.state.contact.failure))
        return chosen.outgoing.link if chosen and chosen.outgoing else None

    def in_use(self) -> list[str]:
        """Return the peers that this device issues to, and so should keep a link ready for."""
        from ska.device import status

        return status.in_use(self._home)

    def sync(
        self,
        outputs: Mapping[str, Sequence[Output]] | None = None,
        *,
        url: str | None = None,
        proxy_ca: StrPath | None = None,
    ) -> Synced:
        """Reconcile with the server now, rekey if that is due, and ask to rejoin if need be.

        `outputs` reports, by peer, the health of those that have changed since the last report.
        `url` is for a server that has moved, and `proxy_ca` the file of the CA of a proxy there.
        """
        from ska.device.syncing import Syncer

        caller = self._caller()
        syncer = Syncer(caller, outputs or {})
        with caller.turn(self._timeout, detour=_detour(url, proxy_ca)):
            syncer.run((), self.rekey_every, may_rejoin=True)
        self._gave_up.clear()
        return Synced(sorted(syncer.stated), list(dict.fromkeys(map(str, syncer.problems))))

    def claims(self, held: Sequence[Claim], sought: Sequence[Claim]) -> Outcome:
        """For an agent: announce its keys, and ask who has those of its peers."""
        from ska.device import claiming

        caller = self._caller()
        with caller.turn(self._timeout):
            return claiming.exchange(caller, held, sought)

    def gate_key(self) -> Secret:
        """For an agent: the X25519 key of outputs that have none. It lasts as the identity does."""
        with self._home.files() as files:
            return combine(labels.GATE_KEY, b"", *files.state().signature_keys)

    def watch(self) -> bool:
        """Wait up to 50 seconds for news, and return whether a sync would bring any.

        It takes no lock and changes nothing, so it can run in a thread beside all else.
        """
        with self._home.files() as files:
            state = files.state()
        if self._caller().watch(state):
            return True
        # The server tells news once, and a call that was cut short may hold it.
        with self._home.files() as files:
            state = files.state()
        unfinished = state.pending or state.agenda.changed or state.agenda.walk
        return bool(unfinished) and not state.contact.standing

    def rekey(self) -> None:
        """Replace the chain and the prekey, and have the links in both directions renewed."""
        from ska.device import rekeying
        from ska.device.syncing import Syncer

        caller = self._caller()
        with caller.turn(self._timeout):
            rekeying.rekey(caller, renew_links=True)
            # The old prekey goes once its offers are fetched. A failure shows in the status.
            with suppress(Unavailable, ProtocolError):
                Syncer(caller, {}).run((), self.rekey_every, may_rejoin=False)

    def status(self) -> Status:
        from ska.device import status

        return status.status(self._home)

    def peers(self) -> list[Peer]:
        """List the pinned peers."""
        from ska.device import status

        return status.listing(self._home)

    def repin(self, peer: str, fingerprint: str) -> None:
        """Pin `peer` to the keys that the server holds, if they have this fingerprint."""
        from ska.device import pinning
        from ska.device.syncing import Syncer

        peer, expected = self._peer(peer), pinning.read_fingerprint(fingerprint)
        caller = self._caller()
        with caller.turn(self._timeout):
            pinning.repin(caller, peer, expected)
            Syncer(caller, {}).run((), self.rekey_every, may_rejoin=False)

    def confirm_authority(self, fingerprint: str) -> bool:
        """Let an adopted authority replace pins. Return whether that is new."""
        from ska.device import adopting, pinning
        from ska.device.syncing import Syncer

        expected, caller = pinning.read_fingerprint(fingerprint), self._caller()
        with caller.turn(self._timeout):
            if not caller.state.trust.charter:
                Syncer(caller, {}).run((), self.rekey_every, may_rejoin=False)
            return adopting.confirm(caller, expected)

    def close(self) -> None:
        """Drop the connections to the server, if any are open."""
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

    def _caller(self) -> Caller:
        # One for each process: a forked child must not speak on its parent's connection.
        if os.getpid() not in self._callers:
            from ska.device.calls import Caller

            caller = Caller(self._home, self._observer, self._transport)
            self._callers.setdefault(os.getpid(), caller)
        return self._callers[os.getpid()]

    def _view(self, files: Files, peer: str) -> _View:
        state = files.state()
        return _View(state, files.links(peer), state.contact.now(self.clock))

    def _has_given_up(self, task: str, view: _View) -> bool:
        """Whether a brief try has failed too lately for a key request to wait for another."""
        pause = min(RETRY_SECONDS, view.state.link_lifetime / 8)
        here = self._gave_up.get(task, Moment()).is_within(pause, view.now)
        return here or view.state.contact.is_cut_off(pause, view.now)

    def _must_sync(self, view: _View) -> bool:
        state, held, now = view
        contact = state.contact
        # Only the server can lift a refusal, and without it there is no key to hold up.
        if contact.standing in refusals.PAUSING or held.verdict:
            return True
        fresh = contact.synced.is_within(sync_period(state.link_lifetime), now)
        return not (fresh or self._has_given_up("", view))

    def _is_due(self, view: _View, peer: str) -> bool:
        due = view.links.is_due(view.now, view.state.link_lifetime)
        return due and not self._has_given_up(peer, view)

    def _sync_first(self, peer: str) -> list[SkaError]:
        """A failure is saved for the status, and a refusal then stops the key itself."""
        from ska.device.syncing import Syncer

        caller = self._caller()
        syncer = Syncer(caller, {})
        try:
            with caller.turn(min(self._timeout, _BRIEF_SECONDS)):
                syncer.run((peer,), self.rekey_every, may_rejoin=False)
        except LockHeld:
            self._gave_up[""] = caller.now()
        except Unavailable, ProtocolError, Refused:
            pass
        return syncer.problems

    def _collect(self, peer: str, ids: list[KeyId], *, may_sync: bool = False) -> list[SessionKey]:
        """Return none if a sync is due, or a link has yet to be fetched."""
        with self._observer.stage(SESSION_KEY), self._home.files() as files:
            view = self._view(files, peer)
            if may_sync and self._must_sync(view):
                return []
            _check_allowed(view, peer)
            held = {each.id: each for each in view.links.incoming}
            wanted = {key_id.link for key_id in ids}
            ended = {each.id for each in view.links.installed} - held.keys()
            if wanted & ended or any(held[at].left(view.now) <= 0 for at in wanted & held.keys()):
                raise KeyUnavailable(f"that key has expired; ask {peer} for a new one")
            if not wanted <= held.keys():
                return []
            changed, keys = tree.collect_across({at: held[at].link for at in wanted}, peer, ids)
            held |= {at: held[at]._replace(nodes=link.nodes) for at, link in changed.items()}
            files.save(links_change(peer, view.links._replace(incoming=tuple(held.values()))))
            return keys

    def _renew(self, peer: str, count: int, *, urgent: bool) -> None:
        """Open a new link. Unless `urgent`, the old one is live and may serve a while longer."""
        from ska.device import linking

        caller = self._caller()
        try:
            with caller.turn(self._timeout if urgent else _BRIEF_SECONDS, wait=urgent):
                try:
                    caller.catch_up()
                    with self._home.files() as files:
                        state, held, now = self._view(files, peer)
                    usable = held.for_issuing(count, now, cut_off=False)
                    if not usable or held.is_due(now, state.link_lifetime):
                        linking.open_link(caller, peer)
                except (Unavailable, ProtocolError) as error:
                    if caller.state.pending:
                        caller.note_failure(error)
                    raise
        except (Unavailable, ProtocolError, Refused) as error:
            if urgent:
                raise
            # A refusal that ends the old link is in the home by now, and stops the key.
            if not isinstance(error, LockHeld):
                self._gave_up[peer] = caller.now()


def _detour(url: str | None, proxy_ca: StrPath | None) -> Detour | None:
    from ska.device.courier import Detour

    if proxy_ca and url is None:
        raise InputError("a proxy's CA goes with the proxy's URL; give --url too")
    return None if url is None else Detour(url, proxy_ca)


def _check_allowed(view: _View, peer: str) -> None:
    if view.state.contact.standing in refusals.PAUSING:
        raise refusals.of_device(view.state)
    if view.links.verdict:
        raise refusals.explain(view.links.verdict, peer)
