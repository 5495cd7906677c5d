"""A device's private directory.

    state/tls.pem       the client certificate and its key
    state/device.json   keys, chain, the server's time, and the call under way
    state/own.card      its card, for a server that has lost it
    state/NAME.links    the links with one peer, or with the server
    state/NAME.pin      one peer's identity keys and latest prekey
    state/journal       a change to several files, until all of them are replaced

There are two locks, taken in this order. `calling` covers a whole exchange with the server.
`files` is brief, so keys on live links never wait for the network.
"""

import errno
import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, TypeVar

from ska.common.clock import SYSTEM, Clock
from ska.common.documents import Damaged, Json
from ska.common.files import LOCK_SECONDS, Locked, StrPath, failure
from ska.device.home.links import Links
from ska.device.home.migrations import FORMAT
from ska.device.home.pins import Pin
from ska.device.home.state import State
from ska.device.home.values import from_json, to_json
from ska.errors import Malformed, StorageError, root_cause
from ska.protocol.names import SERVER, read_name

if TYPE_CHECKING:
    from ska.protocol.trust import Card

DEVICE = "device.json"
CREDENTIAL = "tls.pem"
CARD = "own.card"
_JOURNAL = "journal"
_LINKS = ".links"
_PIN = ".pin"
_NO_CHECK = b'"credential_check": ""'
# A bad sector or a wrong owner is one file's fault, and must not stop the work on others.
_OF_ONE_FILE = errno.EIO, errno.EACCES, errno.EISDIR
# Even with no patience for the server, another's write is worth waiting for.
_LEAST_PATIENCE = 2.0

T = TypeVar("T")
Changes = dict[str, Json]

_ENROL_AGAIN = "have this device revoked, and enrol it again in a new home"


def _journal_from_json(data: Json) -> Json:
    # A name with a path in it would have a command run as root write outside the home.
    changes = {name: dict(change) for name, change in data.items()}
    for name in changes:
        read_name(os.path.splitext(name)[0].encode())
        if name not in (DEVICE, CARD) and not name.endswith((_LINKS, _PIN)):
            raise Malformed
    return changes


def state_change(state: State) -> Changes:
    return {DEVICE: to_json(state)}


def card_change(card: "Card") -> Changes:
    return {CARD: to_json(card)}


def links_change(peer: str, links: Links) -> Changes:
    return {peer + _LINKS: to_json(links)}


def pin_change(peer: str, pin: Pin) -> Changes:
    return {peer + _PIN: to_json(pin)}


def credential_check(pem: bytes) -> str:
    """OpenSSL reads that file itself, so `device.json` holds its checksum."""
    return hashlib.sha256(pem).hexdigest()


def _remedy(name: str) -> str:
    if name in (DEVICE, _JOURNAL):
        return _ENROL_AGAIN
    if name == CARD:
        return "run `ska sync`, which replaces it"
    peer = os.path.splitext(name)[0]
    if peer == SERVER:
        return "run `ska session`, which replaces it"
    return (
        f"run `ska peers --repin {peer} FINGERPRINT`, with the one from `ska status` on {peer}; "
        f"or delete the file, if {peer} is revoked"
    )


def _checked(name: str, data: Json) -> Json:
    from_json(Pin, data) if name.endswith(_PIN) else from_json(Links, data)
    return data


class Files(Locked):
    """The state of a home, under its lock. A change that a crash cut short is finished first."""

    def __init__(self, path: str, patience: float, decoded: dict[bytes, State]) -> None:
        super().__init__(path, patience)
        self._decoded = decoded

    def __enter__(self) -> "Files":
        try:
            if self.has(_JOURNAL):
                self._finish(self.load(_JOURNAL, _journal_from_json) or {})
        except BaseException:
            self.__exit__()
            raise
        return self

    def load(self, name: str, decode: Callable[[Json], T]) -> T | None:
        path = os.path.join(self.path, name)
        try:
            raw = self.read(name)
        except StorageError as error:
            if getattr(root_cause(error), "errno", None) in _OF_ONE_FILE:
                raise Damaged(f"{error}; if it is lost, {_remedy(name)}") from None
            raise
        return None if raw is None else FORMAT.decode(path, raw, decode, _remedy(name))

    def damaged(self) -> list[str]:
        """Say what is wrong with the card, and with each peer's file that fails its checksum."""
        problems = list(filter(None, [self.card_problem()]))
        for name in self._of_peers():
            with suppress(StorageError):
                if FORMAT.is_current(name, self.read(name) or b""):
                    continue
            try:
                self.load(name, partial(_checked, name))
            except Damaged as error:
                problems.append(str(error))
        return problems

    def card_problem(self) -> str:
        try:
            self.load(CARD, itemgetter("warrants"))
        except Damaged as error:
            return str(error)
        return ""

    def migrate(self) -> None:
        """Write each file in today's format. `device.json` goes last, to say that all is done."""
        raw = self.read(DEVICE)
        # Finishing a journal of 0.1 writes it too, but leaves that check empty.
        if raw is None or (FORMAT.is_current(DEVICE, raw) and _NO_CHECK not in raw):
            return
        own, changes = self.load(DEVICE, dict), {}
        for name in self._of_peers():
            with suppress(Damaged):
                changes[name] = self.load(name, partial(_checked, name)) or {}
        self.write(changes)
        check = {"credential_check": credential_check(self.read(CREDENTIAL) or b"")}
        self.write({DEVICE: (own or {}) | check})

    def _of_peers(self) -> list[str]:
        return sorted(name for name in self.names() if name.endswith((_LINKS, _PIN)))

    def check_credential(self, expected: str) -> None:
        if expected not in ("", credential_check(self.read(CREDENTIAL) or b"")):
            path = os.path.join(self.path, CREDENTIAL)
            raise Damaged(f"{path} is damaged; put it back from a copy, or {_ENROL_AGAIN}")

    def save(self, changes: Mapping[str, Json]) -> None:
        """Replace the files, all or none."""
        if len(changes) > 1:
            self.write({_JOURNAL: dict(changes)})
            self._finish(changes)
        else:
            self.write(changes)

    def write(self, changes: Mapping[str, Json], first: Mapping[str, bytes] = {}) -> None:
        """Replace the files. A crash may leave any of them as they were."""
        self.replace(
            {**first} | {name: FORMAT.encode(name, data) for name, data in changes.items()}
        )

    def _finish(self, changes: Mapping[str, Json]) -> None:
        self.write(changes)
        self.remove(_JOURNAL)

    def links(self, peer: str) -> Links:
        try:
            return self.load(peer + _LINKS, partial(from_json, Links)) or Links()
        except Damaged:
            if peer != SERVER:
                raise
            # That file held one outgoing link, which the next key request replaces.
            return Links()

    def pin(self, peer: str) -> Pin | None:
        return self.load(peer + _PIN, partial(from_json, Pin))

    def card(self) -> "Card | None":
        """A damaged one is as good as none: the server has a copy, or the authority signs again."""
        from ska.protocol.trust import Card

        with suppress(Damaged):
            return self.load(CARD, partial(from_json, Card))
        return None

    def find_state(self) -> State | None:
        """Every key needs it and it seldom changes, so the same bytes are not decoded twice."""
        with suppress(StorageError):
            if (raw := self.read(DEVICE)) and (last := self._decoded.get(raw)):
                return last
        self._decoded.clear()
        if state := self.load(DEVICE, partial(from_json, State)):
            self._decoded[self.read(DEVICE) or b""] = state
        return state

    def state(self) -> State:
        if not (state := self.find_state()) or not state.chain:
            home = os.path.dirname(self.path)
            raise StorageError(f"the device in {home} is gone; enrol again with a new invite")
        return state

    def erase_links(self, *peers: str) -> None:
        self.remove(*(peer + _LINKS for peer in peers))

    def linked(self) -> list[str]:
        return self._named(_LINKS)

    def link_versions(self) -> dict[str, object]:
        """For each peer, a value that changes when its links do."""
        found = ((peer, os.lstat(os.path.join(self.path, peer + _LINKS))) for peer in self.linked())
        return {peer: (stat.st_ino, stat.st_ctime_ns, stat.st_size) for peer, stat in found}

    def pinned(self) -> list[str]:
        return self._named(_PIN)

    def _named(self, suffix: str) -> list[str]:
        return sorted(name.removesuffix(suffix) for name in self.names() if name.endswith(suffix))


class Home:
    def __init__(
        self, path: StrPath, clock: Clock = SYSTEM, patience: float = LOCK_SECONDS
    ) -> None:
        self.path = os.path.abspath(path)
        self.clock = clock
        self._decoded: dict[bytes, State] = {}
        self._patience = min(max(patience, _LEAST_PATIENCE), LOCK_SECONDS)
        self.state = os.path.join(self.path, "state")
        self.credential = os.path.join(self.state, CREDENTIAL)

    def files(self) -> Files:
        return Files(self.state, self._patience, self._decoded)

    def calling(self, patience: float) -> Locked:
        return Locked(self.path, patience)

    def name(self) -> str:
        """Return the name of the enrolled device, having migrated a home of an older format."""
        try:
            os.stat(self.state)
        except (FileNotFoundError, NotADirectoryError):
            found = None
        except OSError as error:
            raise failure("open", self.path, error) from None
        else:
            with self.files() as files:
                files.migrate()
                found = files.load(DEVICE, self._heading)
        if found is None:
            raise StorageError(
                f"no device is enrolled in {self.path}; run `ska enroll INVITE`, or check --home"
            )
        name, enrolling = found
        if enrolling:
            raise StorageError(
                f"the enrolment in {self.path} is unfinished; "
                "run `ska enroll` again with the same invite"
            )
        return name

    def _heading(self, data: Json) -> tuple[str, bool]:
        return str(data["name"]), not data["chain"]
