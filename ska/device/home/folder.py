"""A device's private directory.

    state/tls.pem       the client certificate and its key
    state/device.json   keys, chain, the server's time, and the call under way
    state/own.card      its card, for a server that has lost it
    state/NAME.links    the links with one peer, or with the server
    state/NAME.pin      one peer's identity keys and latest prekey

There are two locks, taken in this order. `calling` covers a whole exchange with the server.
`files` is brief, so keys on live links never wait for the network.
"""

import hashlib
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from ska.common.clock import SYSTEM, Clock
from ska.common.documents import Damaged
from ska.common.files import LOCK_SECONDS, Locked, StrPath, failure
from ska.device.home.links import Links
from ska.device.home.pins import Pin
from ska.device.home.records import CARD as CARD
from ska.device.home.records import DEVICE as DEVICE
from ska.device.home.records import ENROL_AGAIN, JOURNAL, LINKS, PIN, Known, Records
from ska.device.home.records import Changes as Changes
from ska.device.home.state import State
from ska.errors import StorageError
from ska.protocol.names import SERVER

if TYPE_CHECKING:
    from ska.protocol.trust import Card

CREDENTIAL = "tls.pem"
# Even with no patience for the server, another's write is worth waiting for.
_LEAST_PATIENCE = 2.0


def state_change(state: State) -> Changes:
    return {DEVICE: state}


def card_change(card: Card) -> Changes:
    return {CARD: card}


def links_change(peer: str, links: Links) -> Changes:
    return {peer + LINKS: links}


def pin_change(peer: str, pin: Pin) -> Changes:
    return {peer + PIN: pin}


def credential_check(pem: bytes) -> str:
    """OpenSSL reads that file itself, so `device.json` holds its checksum."""
    return hashlib.sha256(pem).hexdigest()


class Files(Records):
    """The state of a home, under its lock."""

    def damaged(self) -> list[str]:
        """Say what is wrong with each file that fails its checksum."""
        return list(filter(None, map(self.problem, (DEVICE, CARD, *self._of_peers()))))

    def card_problem(self) -> str:
        return self.problem(CARD)

    def migrate(self) -> None:
        """Write each file in today's format. `device.json` goes last, to say that all is done."""
        own = self.find_state()
        if not own or own.credential_check:
            return
        changes = {}
        for name in self._of_peers():
            with suppress(Damaged):
                changes[name] = self.load(name)
        changes |= self.old_journal()
        self.write(changes)
        self.remove(*filter(self.has, [JOURNAL]))
        check = credential_check(self.read(CREDENTIAL) or b"")
        self.write(state_change(changes.get(DEVICE, own)._replace(credential_check=check)))

    def _of_peers(self) -> list[str]:
        return sorted(name for name in self.names() if name.endswith((LINKS, PIN)))

    def check_credential(self, expected: str) -> None:
        if expected not in ("", credential_check(self.read(CREDENTIAL) or b"")):
            path = os.path.join(self.path, CREDENTIAL)
            raise Damaged(f"{path} is damaged; put it back from a copy, or {ENROL_AGAIN}")

    def links(self, peer: str) -> Links:
        try:
            return self.load(peer + LINKS) or Links()
        except Damaged:
            if peer != SERVER:
                raise
            # That file held one outgoing link, which the next key request replaces.
            return Links()

    def pin(self, peer: str) -> Pin | None:
        pin: Pin | None = self.load(peer + PIN)
        return pin

    def card(self) -> Card | None:
        """A damaged one is as good as none: the server has a copy, or the authority signs again."""
        with suppress(Damaged):
            card: Card | None = self.load(CARD)
            return card
        return None

    def find_state(self) -> State | None:
        state: State | None = self.load(DEVICE)
        return state

    def state(self) -> State:
        if not (state := self.find_state()) or not state.chain:
            home = os.path.dirname(self.path)
            raise StorageError(f"the device in {home} is gone; enrol again with a new invite")
        return state

    def erase_links(self, *peers: str) -> None:
        self.remove(*(peer + LINKS for peer in peers))

    def linked(self) -> list[str]:
        return self._named(LINKS)

    def link_versions(self) -> dict[str, object]:
        """For each peer, a value that changes when its links do."""
        versions: dict[str, object] = dict.fromkeys(self.linked())
        for peer in versions:
            with suppress(StorageError):
                versions[peer] = self.head(peer + LINKS)
        return versions

    def pinned(self) -> list[str]:
        return self._named(PIN)

    def _named(self, suffix: str) -> list[str]:
        return sorted(name.removesuffix(suffix) for name in self.names() if name.endswith(suffix))


class Home:
    def __init__(
        self, path: StrPath, clock: Clock = SYSTEM, patience: float = LOCK_SECONDS
    ) -> None:
        self.path = os.path.abspath(path)
        self.clock = clock
        self._known: dict[str, Known] = {}
        self._patience = min(max(patience, _LEAST_PATIENCE), LOCK_SECONDS)
        self.state = os.path.join(self.path, "state")
        self.credential = os.path.join(self.state, CREDENTIAL)

    def files(self) -> Files:
        return Files(self.state, self._patience, self._known)

    def calling(self, patience: float) -> Locked:
        return Locked(self.path, patience)

    def name(self) -> str:
        """Return the name of the enrolled device, having migrated a home of an older format."""
        try:
            os.stat(self.state)
        except FileNotFoundError, NotADirectoryError:
            found = None
        except OSError as error:
            raise failure("open", self.path, error) from None
        else:
            with self.files() as files:
                files.migrate()
                found = files.find_state()
        if found is None:
            raise StorageError(
                f"no device is enrolled in {self.path}; run `ska enroll INVITE`, or check --home"
            )
        if not found.chain:
            raise StorageError(
                f"the enrolment in {self.path} is unfinished; "
                "run `ska enroll` again with the same invite"
            )
        return found.name
