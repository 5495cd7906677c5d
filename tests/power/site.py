"""A server and two devices, each in its own folder, and all that they have promised so far.

The guest records these methods, and the judge calls them again after each cut.
"""

import itertools
import json
import os
import shutil
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

from ska import Device
from ska.device.refusals import NeverSent
from ska.errors import Refused
from ska.protocol import keyid
from ska.server import Server, backup, config, restore, rotation
from ska.server.service.answers import Service
from tests.formats.stored import FIXTURES
from tests.harness import Clock
from tests.harness.transports import Through

DEVICES = "alice", "bob"
MACHINES = "server", *DEVICES
RERUN = "init", "invite", "enrol", "join", "rotate", "back_up", "restore", "confirm", "revoke"
"""The commands that a user runs again if they were cut short. SKA finishes the others itself."""


@dataclass
class Promises:
    unfinished: tuple = ()
    invited: set = field(default_factory=set)
    active: set = field(default_factory=set)
    revoked: set = field(default_factory=set)
    groups: dict = field(default_factory=dict)
    events: Counter = field(default_factory=Counter)
    has_backup: bool = False
    needs_confirming: bool = False
    refusing: set = field(default_factory=set)
    """Each device with a peer whose revocation it has heard of."""
    issued: set = field(default_factory=set)
    """Issuer, collector, link and leaf. An id has a random part, which would hide a repeat."""
    owed: dict = field(default_factory=dict)
    """By id, the issuer, collector and value of each key that can still be collected."""
    collected: dict = field(default_factory=dict)
    erased: dict = field(default_factory=dict)
    """By device, the secrets that its files must hold no more."""


class Mark(NamedTuple):
    folder: int
    scene: str | None
    is_done: bool
    """Whether a command has just ended."""
    promises: Promises
    live: dict
    """Each machine's files, as it would have them if its power did not fail."""
    time: float


class _Killed(BaseException):
    pass


@contextmanager
def replacing_sync(place, action):
    """Run `action` in place of one call of `fsync` or `fdatasync`, counted from 0."""
    calls = itertools.count()

    def counted(real):
        return lambda fd: action() if next(calls) == place else real(fd)

    with mock.patch.multiple(os, fsync=counted(os.fsync), fdatasync=counted(os.fdatasync)):
        yield
    assert next(calls) > place, "there is no such sync"


class Site(ExitStack):
    def __init__(self, folders, promises, skew=0, handover=lambda: None):
        """`handover` is called whenever the work passes from one machine to another."""
        super().__init__()
        self.folders, self.promises, self.online = folders, promises, True
        self.path = folders["server"] / "server"
        self.backup = folders["server"] / "store.backup"
        self.clock = Clock()
        self.clock.skew = skew
        self.clock.reboot()
        self._handover = handover
        self._options = {"clock": self.clock, "transport": Through(self._carry)}
        self._own = {"authority": folders["server"] / "authority.key", "clock": self.clock}
        self._server = self._service = None
        self._taking = {}

    def home(self, name):
        return self.folders[name] / name

    def device(self, name):
        return Device.open(self.home(name), **self._options)

    def server(self):
        if not self._server:
            self._server = self.enter_context(Server.open(self.path, **self._own))
            self._service = Service(self._server.directory)
        return self._server

    def events(self):
        return Counter((each.event, each.device) for each in self.server().audit())

    def perform(self, verb, *arguments):
        getattr(self, verb)(*arguments)
        if verb in RERUN:
            self.promises.unfinished = ()
        if verb in (*RERUN, "rekey"):
            self.promises.events |= self.events()

    def begin(self, verb, *arguments):
        """Withdraw what the command may rightly undo, whether it ends or is cut short."""
        promises = self.promises
        promises.unfinished = (verb, *arguments) if verb in RERUN else ()
        if verb == "collect":
            self._taking = self._owed(*arguments)
            promises.owed = {at: key for at, key in promises.owed.items() if at not in self._taking}
        if verb in ("restore", "revoke") or (verb == "enrol" and arguments[0] in promises.active):
            promises.owed = {}

    def init(self):
        if not (self.path / config.FILE).exists():
            Server.init(self.path, "https://127.0.0.1:1", **self._own).close()

    def invite(self, name, file, replace=False):
        self.server().invite(name, self.folders["server"] / file, replace=replace)
        self.promises.invited.add((name, file))

    def enrol(self, name, file):
        Device.enroll(self.folders["server"] / file, self.home(name), **self._options).close()
        self.promises.invited.discard((name, file))
        self.promises.active.add(name)

    def renew(self, name, peer):
        self.device(name).renew(peer)

    def issue(self, name, peer, count):
        promises = self.promises
        for key in self.device(name).sessions(peer, count):
            at = keyid.parse(key.id)
            assert (name, peer, at.link, at.leaf) not in promises.issued, "a key is issued again"
            promises.issued.add((name, peer, at.link, at.leaf))
            promises.owed[key.id] = name, peer, key.reveal()

    def collect(self, name, peer):
        """Take what `begin` has set aside."""
        self.take(name, peer, self._taking)

    def take(self, name, peer, keys):
        end = self.server() if name == "server" else self.device(name)
        for key in end.collect_many(peer, list(keys)):
            assert key.reveal() == keys[key.id][2], "the two ends get different keys"
            self.promises.owed.pop(key.id, None)
            self.promises.collected[key.id] = keys[key.id]

    def sync(self, name):
        assert self.device(name).sync().problems == []
        self.promises.refusing |= {(name, peer) for peer in self.promises.revoked}

    def knock(self, name):
        """A sync after a restore, which is refused until the operator confirms."""
        with suppress(Refused):
            self.device(name).sync()

    def rekey(self, name):
        self.device(name).rekey()

    def join(self, name, group):
        self.server().group_add(group, [name])
        self.promises.groups[name] = group

    def revoke(self, name):
        self.server().revoke(name)
        self.promises.active.discard(name)
        self.promises.revoked.add(name)

    def rotate(self):
        rotation.rotate(self.server())

    def back_up(self):
        if not self.backup.exists():
            backup.write(self.server(), self.backup)
        self.promises.has_backup = True

    def restore(self):
        restore.restore(self.path, self.backup, clock=self.clock)

    def confirm(self):
        if self.promises.needs_confirming:
            for name in sorted(self.promises.active):
                self.knock(name)
        self.server().confirm()
        self.promises.needs_confirming = False

    def kill(self, place, verb, *arguments):
        """End a command before a sync, so that the next one reads what is only in the cache."""

        def die():
            raise _Killed

        with replacing_sync(place, die), suppress(_Killed):
            getattr(self, verb)(*arguments)

    def wait(self, seconds):
        self.clock.advance(seconds)

    def damage(self):
        """Ruin the store, and with it the events since the backup."""
        self.close()
        self._server = None
        for file in (self.path / "store").iterdir():
            file.write_bytes(os.urandom(8192))
        self.promises.events.clear()
        self.promises.unfinished = ("restore",)
        self.promises.needs_confirming = True

    def unpack(self):
        """Lay out what release 0.1 stored."""
        stored, promises = FIXTURES[0], self.promises
        for name, folder in self.folders.items():
            shutil.copytree(stored / name, folder / name)
        expected = json.loads((stored / "expected.json").read_text())
        self.clock.skew += expected["time"] - self.clock.now()
        promises.active, promises.revoked = {"alice", "bob"}, {"dave"}
        for kind, kept, *ends in (
            ("held", promises.owed, "alice", "bob"),
            ("offered", promises.owed, "bob", "alice"),
            ("server", promises.owed, "alice", "server"),
            ("taken", promises.collected, "alice", "bob"),
        ):
            key_id, key = expected[kind]
            kept[key_id] = (*ends, bytes.fromhex(key))
            promises.issued.add((*ends, *keyid.parse(key_id)[:2]))

    def migrate(self, name):
        self.server() if name == "server" else self.device(name)

    def _owed(self, name, peer):
        return {at: key for at, key in self.promises.owed.items() if key[:2] == (peer, name)}

    def _carry(self, request):
        if not self.online:
            raise NeverSent("the server is down; try again")
        self._handover()
        self.server()
        answer = self._service.answer(request).body
        self._handover()
        return answer
