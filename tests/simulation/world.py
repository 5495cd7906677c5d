"""What a run takes place in: clocks, machines, the key server and the network between them."""

import os
import random
import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from ska import Device
from ska.common import clock
from ska.device.home.folder import Home
from ska.device.refusals import NeverSent
from ska.errors import Unavailable
from ska.server import Server, backup
from ska.server.service.answers import Service
from ska.server.service.throttle import Busy
from ska.server.service.upkeep import Upkeep

MINUTE, HOUR, DAY = 60, 3600, 86_400
START = 1_800_000_000
FOUNDERS = ("a", "b", "c")
"""The devices that are enrolled when a run starts."""

_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class Crash(BaseException):
    """Ends a party's process. No `except Exception` stops it."""


class Time:
    """True time, which passes only when the simulation says so."""

    def __init__(self):
        self.now = float(START)


class Clock(clock.Clock):
    """One party's clocks. Each reading is also a point at which that party can crash."""

    def __init__(self, time):
        self._time = time
        self._boots, self.booted = 0, START - HOUR
        self.skew = 0
        self.readings_left = None

    def reboot(self):
        self._boots, self.booted = self._boots + 1, self._time.now

    def now(self):
        return self._read() + self.skew

    def monotonic(self):
        return self._read() - self.booted

    def boot(self):
        return f"boot {self._boots}", self.monotonic()

    def _read(self):
        if self.readings_left == 0:
            self.readings_left = None
            raise Crash
        if self.readings_left:
            self.readings_left -= 1
        return self._time.now


class Site:
    """The key server's machine."""

    def __init__(self, path, authority, time):
        self.path, self._authority, self.clock = path, authority, Clock(time)
        self.down = False
        self._start()

    def _start(self):
        self.server = Server.open(self.path, authority=self._authority, clock=self.clock)
        self.service, self.upkeep = Service(self.server.directory), Upkeep(self.server.directory)

    @contextmanager
    def stopped(self):
        self.server.close()
        yield
        self._start()

    def restart(self):
        with self.stopped():
            self.clock.reboot()


class Network:
    """Carries each request to the real service, unless a mishap befalls it."""

    def __init__(self, time, site, on_answer=lambda sender, answer: None):
        self._time, self._site, self._on_answer = time, site, on_answer
        self.mishap = None
        """Its kind, and how many requests pass before it."""
        self.sent, self.delayed = [], []
        self.troubles = self.answered = 0
        self._answers = {}

    def deliver(self, sender, request):
        try:
            answer = self._site.service.answer(request)
        except Busy:
            self.troubles += 1
            raise Unavailable("the key server is busy") from None
        self._on_answer(sender, answer)
        return answer.body

    def carry(self, sender, request, patience):
        self._time.now += 0.01
        if self._site.down or sender.cut_off:
            self.troubles += 1
            raise NeverSent("cannot reach the key server")
        kind, number = self._next_mishap()
        self.sent.append((sender, request))
        if kind == "delay":
            self.delayed.append((sender, request))
        if kind in ("drop", "delay"):
            raise self._timeout(patience)
        if kind == "kill-sender":
            raise Crash
        if kind == "kill-server":
            return self._deliver_and_crash(sender, request, number)
        if kind == "double":
            self.deliver(sender, request)
        answer, earlier = self.deliver(sender, request), self._answers.get(sender)
        self._answers[sender] = answer
        if kind == "drop-answer":
            raise self._timeout(patience)
        if kind == "kill-receiver":
            raise Crash
        if kind == "old-answer" and earlier:
            return earlier
        if kind == "slow":
            self._time.now += 2.5
        self.answered += 1
        return answer

    def _next_mishap(self):
        if not self.mishap:
            return None, 0
        kind, before, number = self.mishap
        self.mishap = (kind, before - 1, number) if before else None
        self.troubles += not before and kind != "double"
        return (None, 0) if before else (kind, number)

    def _timeout(self, patience):
        self._time.now += max(patience, 0.5)
        return Unavailable("the key server did not answer")

    def _deliver_and_crash(self, sender, request, readings):
        self._site.clock.readings_left = readings
        try:
            self.deliver(sender, request)
        except Crash:
            pass
        finally:
            self._site.clock.readings_left = None
        self._site.restart()
        raise Unavailable("the key server closed the connection")


class Machine:
    """A device's machine. It is also the transport of the device."""

    def __init__(self, name, home, time, network):
        self.name, self.home, self.clock = name, home, Clock(time)
        self._network = network
        self.device = self.invite = self.invite_id = self.replaces = self.fingerprint = None
        self.cut_off = False
        self.agent_synced_at = 0
        self.copies = []

    def exchange(self, request, patience):
        return self._network.carry(self, request, patience)

    def close(self):
        pass

    def start(self):
        self.device = Device.open(self.home, clock=self.clock, transport=self)

    def enrol(self):
        options = {"name": self.name, "clock": self.clock, "transport": self}
        self.device = Device.enroll(self.invite, self.home, **options)
        self.fingerprint = self.read().fingerprint

    def read(self, peer=None):
        """Return what a thief of the home would find: its state, or its links with `peer`."""
        with Home(self.home).files() as files:
            return files.links(peer) if peer else files.state()

    def pin(self, peer):
        with Home(self.home).files() as files:
            return files.pin(peer)

    def __repr__(self):
        return f"{self.replaces}'" if self.replaces else self.name


@contextmanager
def seeded_entropy(seed):
    """Fingerprints decide when devices rekey, so they too must follow from the steps."""
    real, os.urandom = os.urandom, random.Random(seed).randbytes
    try:
        yield
    finally:
        os.urandom = real


def scratch():
    return TemporaryDirectory(prefix="ska-simulation-", dir=_IN_MEMORY)


def copy(source, target):
    shutil.rmtree(target, ignore_errors=True)
    return shutil.copytree(source, target, copy_function=shutil.copy)


@cache
def _kept():
    return scratch()


@cache
def template(scheme):
    """Return the folder that each run copies: a server, the founders' homes and two backups."""
    folder, time = Path(_kept().name, scheme), Time()
    time.now -= 10 * MINUTE
    with seeded_entropy(scheme):
        options = {"allow_classic": True, "authority": folder / "authority", "clock": Clock(time)}
        folder.mkdir()
        Server.init(folder / "server", "https://127.0.0.1:1", **options).close()
        site = Site(folder / "server", folder / "authority", time)
        with site.server as server:
            site.upkeep.run()
            backup.write(server, folder / "empty.backup")
            for name in FOUNDERS:
                machine = Machine(name, folder / name, time, Network(time, site))
                machine.invite = server.invite(name, folder / f"{name}.invite", scheme=scheme).file
                machine.enrol()
            backup.write(server, folder / "founders.backup")
    return folder
