"""What targets work in: a real server and two devices, with no way out of a scratch folder."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import httpx

from ska import Device
from ska.device.transport.https import Https
from ska.errors import SkaError
from ska.server import Server
from ska.server.service.answers import Service
from ska.server.service.throttle import Throttle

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
        """Turns a device's request into a body, or into a status and a body."""
        self.callback(signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, _hang))
        self.patch(Https, "_send", lambda _, post, deadline: self._send(post))
        self.patch(socket.socket, "connect", _escape)
        self.patch(socket, "getaddrinfo", _escape)
        self.patch(os, "fsync", lambda _: None)
        self.patch(os, "replace", _confined(os.replace))

    def patch(self, owner, name, value):
        self.enter_context(mock.patch.object(owner, name, value))

    @cached_property
    def server(self):
        return self.enter_context(Server.init(self.scratch / "server", "https://127.0.0.1:1"))

    @cached_property
    def service(self):
        service = Service(self.server)
        service.throttle = Throttle(10**9)
        return service

    @cached_property
    def pair(self):
        return self.enrol("alice"), self.enrol("bob")

    def invite(self, name):
        return Path(self.server.invite(name, self.scratch / f"{name}.invite").file)

    def enrol(self, name):
        return Device.enroll(self.invite(name), self.scratch / name, timeout=0)

    def serve(self, request):
        return self.service.answer(request).body

    def write(self, name, data):
        (path := self.scratch / name).write_bytes(data)
        return path

    def _send(self, post):
        answer = self.answer(post.content)
        return answer if isinstance(answer, tuple) else (200, answer)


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


def away(_request):
    raise httpx.ConnectError("the server is away")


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
