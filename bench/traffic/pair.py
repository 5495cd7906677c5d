"""Real devices and their key server, across a path that counts every IP byte between them.

Nothing here knows which calls a device makes, or when. The kernel counts the bytes and the
server counts the calls, so whatever devices do is in the figures.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.keys import agree
from bench.net import NetworkPath
from bench.traffic.stepped import SKA, stepped_clock
from ska import Device
from ska.agent.throwaway import AgentProcess
from ska.server import Server
from ska.server.throwaway import ServerProcess

DAY_SECONDS = 86_400
# An agent has timers of its own. Without one, a device does nothing until it is asked for a key.
STEP_SECONDS, _JUMP_WITHOUT_AGENTS = 10, 600
# The namespaces are new, so any port is free.
_PORT, _METRICS = 8443, "127.0.0.1:9464"
_NAMES = "alice", "bob"
# Longer than Linux delays an ACK.
_LAST_ACK_SECONDS = 0.25


class Spent(NamedTuple):
    ip_bytes: int
    calls: dict[str, int]


class Pair:
    """Two devices, of which the first issues keys to the second, and their own key server."""

    def __init__(self, stack: ExitStack, link_lifetime: int | None) -> None:
        self._stack = stack
        self._clock = stack.enter_context(stepped_clock())
        self._path = stack.enter_context(NetworkPath())
        self._scratch = Path(stack.enter_context(TemporaryDirectory(prefix="bench-traffic-")))
        self._devices: list[Device] = []
        self._until_key, self._longest_jump = 0, _JUMP_WITHOUT_AGENTS
        url = f"https://{self._path.server_address}:{_PORT}"
        authority = self._scratch / "authority.key"
        with Server.init(self._scratch / "server", url, authority=authority) as server:
            settings = server.path / "ska.toml"
        ours = f"link_lifetime = {link_lifetime}\n" if link_lifetime else ""
        settings.write_text(f'{ours}metrics = "{_METRICS}"\n{settings.read_text()}')
        with Server.open(server.path, authority=authority) as server:
            self.link_lifetime = server.config.link_lifetime
            for name in _NAMES:
                server.invite(name, self._scratch / f"{name}.invite")
        process = ServerProcess(server.path, url, "--workers", "1", command=(*SKA, "serve"))
        stack.callback(process.kill)
        with self._path.server.entered():
            process.start()
        self._clock.adopt_children()
        stack.enter_context(self._path.client.entered())

    def enrol(self) -> None:
        for name in _NAMES:
            device = Device.enroll(self._scratch / f"{name}.invite", self._scratch / name)
            self._devices.append(self._stack.enter_context(device))

    def agree(self) -> None:
        agree(self._devices[0], self._devices[1])

    def sync(self) -> None:
        self._devices[0].sync()

    def rekey(self) -> None:
        for device in self._devices:
            device.rekey()

    def start_agents(self) -> None:
        for device in self._devices:
            agent = AgentProcess(Path(device.home), command=(*SKA, "agent"))
            self._stack.callback(agent.stop, kill=True)
            agent.start()
        self._longest_jump = STEP_SECONDS
        self._clock.adopt_children()

    def live(self, seconds: int, keys_per_day: int) -> None:
        """Let time pass, and agree keys at even intervals."""
        while seconds > 0:
            if self._until_key <= 0:
                self.agree()
                self._until_key = DAY_SECONDS // keys_per_day
            jump = min(self._longest_jump, self._until_key, seconds)
            self._clock.advance(jump)
            self._until_key -= jump
            seconds -= jump

    def once(self, action: Callable[[], None]) -> Spent:
        """What `action` costs, with the opening and closing of its connections."""

        def and_close() -> None:
            action()
            for device in self._devices:
                device.close()

        return self.count(and_close)

    def count(self, action: Callable[[], None]) -> Spent:
        before = self._so_far()
        action()
        after = self._so_far()
        calls = Counter(after.calls) - Counter(before.calls)
        return Spent(after.ip_bytes - before.ip_bytes, dict(sorted(calls.items())))

    def _so_far(self) -> Spent:
        time.sleep(_LAST_ACK_SECONDS)
        self._clock.settle()
        with self._path.server.entered():
            page = httpx.get(f"http://{_METRICS}/metrics", trust_env=False).text
        calls: Counter[str] = Counter()
        for family in text_string_to_metric_families(page):
            for sample in family.samples:
                if sample.name == "ska_requests_total" and sample.value:
                    calls[sample.labels["operation"]] += int(sample.value)
        return Spent(sum(self._path.wire_bytes()), calls)


@contextmanager
def open_pair(link_lifetime: int | None = None) -> Iterator[Pair]:
    """Meanwhile this thread is behind the path, and this process is on the stepped clock."""
    with ExitStack() as stack:
        yield Pair(stack, link_lifetime)
