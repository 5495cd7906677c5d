"""What targets work in: a real server and two devices, with no way out of a scratch folder."""

import os
import signal
import socket
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

from ska import Device
from ska.device.refusals import NeverSent
from ska.errors import SkaError
from tests.harness import Deployment

HANG_CPU_SECONDS = 10


class Hang(BaseException):
    """No `except Exception` in the code under test can swallow this."""


class Case(NamedTuple):
    """One way into a parser. `read` accepts every seed, and may refuse the rest with `errors`."""

    read: Callable[[bytes], object]
    seeds: list[bytes]
    errors: type[Exception] | tuple[type[Exception], ...] = SkaError

    def accepts(self, data):
        """Whatever this raises is a finding."""
        signal.setitimer(signal.ITIMER_PROF, HANG_CPU_SECONDS)
        try:
            self.read(data)
        except self.errors:
            return False
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return True


class Lab(ExitStack):
    def __init__(self):
        super().__init__()
        self.scratch = Path(self.enter_context(TemporaryDirectory(prefix="ska-fuzz-")))
        self.answer = self.serve
        """Turns a device's request into the answer."""
        self.callback(signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, _hang))
        self.enter_context(mock.patch.dict(os.environ, XDG_DATA_HOME=str(self.scratch / "data")))
        self.patch(socket.socket, "connect", _escape)
        self.patch(socket, "getaddrinfo", _escape)
        self.patch(os, "fsync", lambda _: None)
        self.patch(os, "fdatasync", lambda _: None)
        self.patch(os, "replace", _confined(os.replace))

    def patch(self, owner, name, value):
        self.enter_context(mock.patch.object(owner, name, value))

    @cached_property
    def site(self):
        site = self.enter_context(Deployment(self.scratch, max_call_rate=1_000_000))
        site.wire.carry = lambda request: self.answer(request)
        return site

    @cached_property
    def pair(self):
        return self.site.enrol("alice"), self.site.enrol("bob")

    def open(self, home):
        """Unlike the deployment's own, these two keep nothing, however often they run."""
        return Device.open(home, clock=self.site.device_clock, transport=self.site.wire)

    def enrol(self, invite, home, name=None):
        return Device.enroll(invite, home, name=name, transport=self.site.wire)

    def serve(self, request):
        return self.site.service.answer(request).body

    def write(self, name, data):
        (path := self.scratch / name).write_bytes(data)
        return path


class Snapshot:
    """A folder's files, to be put back before each input."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.files = {path.name: path.read_bytes() for path in self._paths()}

    def restore(self, changes=()):
        for path in self._paths():
            path.unlink()
        for name, data in (self.files | dict(changes)).items():
            (self.folder / name).write_bytes(data)

    def _paths(self):
        return [path for path in self.folder.iterdir() if path.is_file()]


class StoreSnapshot:
    """The server's store, likewise."""

    def __init__(self, site):
        self._path = site.path / "store/store.sqlite"
        self._copy = site.enter_context(closing(sqlite3.connect(":memory:")))
        with closing(sqlite3.connect(self._path)) as store:
            store.backup(self._copy)

    def restore(self):
        with closing(sqlite3.connect(self._path)) as store:
            store.execute("PRAGMA synchronous = OFF")
            self._copy.backup(store)


def away(_request):
    raise NeverSent("the server is away")


def text(data):
    """Decode as Python decodes a command line."""
    return data.decode(errors="surrogateescape")


def _hang(*_):
    raise Hang


def _escape(*_, **__):
    raise AssertionError("a target reached for the network")


def _confined(replace):
    def checked(source, target, **directories):
        assert not directories or os.sep not in target, "an input chose where a file goes"
        replace(source, target, **directories)

    return checked
