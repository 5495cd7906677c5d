"""What a hub's CPU spends on each tunnel, with `ska agent` and with Rosenpass, side by side."""

import argparse
import time
from collections.abc import Callable
from functools import partial

from bench import progress
from bench.baselines import rosenpass
from bench.baselines.agent_hub import AgentHub
from bench.baselines.hub import Hub, Place
from bench.baselines.programs import ProgramError
from bench.baselines.race import Race
from bench.net import Namespace
from bench.results import Cell
from ska.protocol.crypto.secret import Secret

PERIOD = rosenpass.PERIOD
_PACKET_SECONDS = 0.25
_LOOK_SECONDS = 1
_PATIENCE_SECONDS = 45


class _Window:
    """The hubs are measured over the same time, which is the turn of whichever asks first."""

    def __init__(self, tunnels: int) -> None:
        self.hubs: list[Hub] = []
        self.busy: list[Hub] = []
        """Those whose interface passes packets."""
        self._tunnels = tunnels
        self._measured: dict[Hub, tuple[float, int]] = {}

    def start_spokes(self) -> None:
        """Over one period, or the keys would all fall due together, and could share their cost."""
        began = time.monotonic()
        for number in progress.track(range(self._tunnels), "Starting the spokes"):
            self._wait_until(began + PERIOD * number / self._tunnels)
            for hub in self.hubs:
                hub.start_spoke(number)

    def step(self, hub: Hub, cell: Cell) -> None:
        if hub not in self._measured:
            self._measure()
        cpu_ms, rotated = self._measured.pop(hub)
        if rotated < self._tunnels:
            raise ProgramError(f"only {rotated} of {self._tunnels} tunnels got a new key")
        cell.info["version"] = hub.version
        cell.add(cpu_ms)

    def _measure(self) -> None:
        old: dict[Hub, dict[int, Secret]] = {hub: {} for hub in self.hubs}
        rotated: dict[Hub, set[int]] = {hub: set() for hub in self.hubs}

        def count_keyed(hub: Hub) -> int:
            old[hub] |= hub.shared_keys()
            return len(old[hub])

        def count_rotated(hub: Hub) -> int:
            rotated[hub] |= {
                n for n, new in hub.shared_keys().items() if new != old[hub].get(n, new)
            }
            return len(rotated[hub])

        self._await(count_keyed)
        before, began = [hub.cpu_seconds() for hub in self.hubs], time.monotonic()
        self._wait_until(began + PERIOD)
        self._await(count_rotated)
        scale = 1000 * PERIOD / (time.monotonic() - began) / self._tunnels
        for hub, cpu in zip(self.hubs, before, strict=True):
            self._measured[hub] = (hub.cpu_seconds() - cpu) * scale, len(rotated[hub])

    def _await(self, count: Callable[[Hub], int]) -> None:
        """Wait until every tunnel of every hub counts, but not for ever."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while min(map(count, self.hubs)) < self._tunnels and time.monotonic() < deadline:
            self._wait_until(time.monotonic() + _LOOK_SECONDS)

    def _wait_until(self, moment: float) -> None:
        while (left := moment - time.monotonic()) > 0:
            for hub in self.busy:
                hub.pass_packet()
            time.sleep(min(left, _PACKET_SECONDS))


def tunnels(race: Race, args: argparse.Namespace) -> None:
    window = _Window(args.tunnels)

    def enter(work: str, make: Callable[..., Hub], *, busy: bool) -> None:
        hub = make(Place(race.stack, race.folder(work), space, len(window.hubs)), args.tunnels)
        window.hubs.append(hub)
        window.busy += [hub] * busy
        race.add(work, partial(window.step, hub), warm_up=False, tunnels=args.tunnels)

    with race.optional("hub-busy", "hub-idle", "rosenpass"):
        space = race.stack.enter_context(Namespace())
        enter("hub-busy", partial(AgentHub, period=PERIOD), busy=True)
        enter("hub-idle", partial(AgentHub, period=PERIOD), busy=False)
        enter("rosenpass", rosenpass.RosenpassHub, busy=True)
    if window.hubs:
        window.start_spokes()
