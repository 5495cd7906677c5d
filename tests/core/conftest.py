import time

import pytest

from ska.device.refusals import NeverSent
from ska.device.transport.https import Https
from ska.server import Server
from ska.server.service.answers import Service
from ska.server.throwaway import throwaway
from tests.core.support import World, configure


class InMemory(World):
    """The real service and store, with no sockets, a recording and a clock that can be set."""

    def __init__(self, server, scratch):
        super().__init__(server, scratch)
        self.service = Service(server)
        self.recording = []
        self.down = False
        self.offset = 0
        self.skew = 0
        """How far the devices' clocks are from the server's."""

    def deliver(self, request):
        skew, self.skew = self.skew, 0
        try:
            answer = self.service.answer(request).body
        finally:
            self.skew = skew
        self.recording.append((request, answer))
        return answer

    def carry(self, request):
        if self.down:
            raise NeverSent("the server is down; try again")
        return self.deliver(request)

    def reconfigure(self, top="", bottom=""):
        configure(self.server.path, top, bottom)
        self.server.close()
        self.server = Server.open(self.server.path)
        self.service = Service(self.server)


@pytest.fixture
def world(tmp_path, monkeypatch):
    server = Server.init(tmp_path / "server", "https://127.0.0.1:1", allow_classic=True)
    world = InMemory(server, tmp_path)
    monkeypatch.setattr(Https, "exchange", lambda _, request, patience: world.carry(request))
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + world.offset + world.skew)
    yield world
    world.server.close()


@pytest.fixture
def pair(world):
    return world.enrol("alice"), world.enrol("bob")


@pytest.fixture(scope="module")
def live():
    """A real `ska serve` with two workers, shared by a module."""
    with throwaway(workers=2, allow_classic=True) as (server, scratch):
        yield World(server, scratch)
