"""What `bench fleet` does to a running fleet, and what it notes of each stage."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from bench.cell import Cell
from bench.fleet.load import HUB, Load
from bench.fleet.nodes import Nodes
from bench.fleet.shard import Keys

_PATIENCE_SECONDS = 180
# What the audit log says when device and store disagree about the past.
_LOSSES = "caught up", "stale home", "cloned home", "halted", "damaged record"


class Stages:
    """Each public method fills a cell. `active` is how many devices should be watching."""

    def __init__(self, nodes: Nodes, load: Load, active: int) -> None:
        self._nodes, self._load, self._active = nodes, load, active
        self._news = nodes.server.news()

    def start(self, cell: Cell) -> None:
        idle, began = self._nodes.memory_bytes(), time.monotonic()
        self._load.ask("start")
        self._until_all_watch(cell, began)
        cell.record(idle_memory_bytes=idle)

    def steady(self, seconds: float, cell: Cell) -> None:
        nodes = self._nodes
        before, began = nodes.readings(), time.monotonic()
        server, load = nodes.cpu_ms(), self._load.cpu_ms()
        time.sleep(seconds)
        elapsed, after = time.monotonic() - began, nodes.readings()
        cell.add(
            1000 * elapsed,
            watches=after["watches"],
            fewest_watches=min(node.readings()["watches"] for node in nodes.running),
        )
        self._note_cpu(cell, server, load)
        gauges = "watches", "workers"
        cell.info["requests"] = {at: n for at, n in (after - before).items() if at not in gauges}
        self._close(cell)

    def revocations(self, names: Sequence[str], cell: Cell) -> None:
        for name in names:
            self._revoke(name, 1, cell)
        self._close(cell)

    def hub(self, spokes: int, cell: Cell) -> None:
        server, load = self._nodes.cpu_ms(), self._load.cpu_ms()
        self._revoke(HUB, spokes, cell)
        self._note_cpu(cell, server, load)
        self._close(cell)

    def kill(self, revoked: str, cell: Cell) -> None:
        """Kill the first node just as it has a revocation to pass on."""
        self._load.ask("spare", [revoked])
        self._nodes.server.revoke(revoked)
        self._active -= 1
        began = time.monotonic()
        self._nodes.running.pop(0).kill()
        self._until_all_watch(cell, began)
        if not _wait(lambda: self._load.gather("heard", revoked)):
            cell.fail("a revocation from just before the kill never reached its peer")

    def restart(self, cell: Cell) -> None:
        [node], load, began = self._nodes.running, self._load.cpu_ms(), time.monotonic()
        node.stop()
        node.start()
        cell.record(down_ms=1000 * (time.monotonic() - began))
        self._until_all_watch(cell, began)
        self._note_cpu(cell, 0, load)

    def _note_cpu(self, cell: Cell, server: float, load: float) -> None:
        """What each side has used since those readings, which tells whose a slow stage is."""
        cell.record(
            server_cpu_ms=self._nodes.cpu_ms() - server, load_cpu_ms=self._load.cpu_ms() - load
        )

    def _revoke(self, name: str, peers: int, cell: Cell) -> None:
        self._load.ask("spare", [name])
        began = time.monotonic()
        self._nodes.server.revoke(name)
        self._active -= 1
        _wait(lambda: len(self._load.gather("heard", name)) >= peers)
        for at in (heard := self._load.gather("heard", name)):
            cell.add(1000 * (at - began))
        for _ in range(peers - len(heard)):
            cell.fail("a peer never heard of the revocation")

    def _until_all_watch(self, cell: Cell, began: float) -> None:
        """Until a reading finds none between two watches, so it errs on the late side."""

        def are_back() -> bool:
            return self._nodes.readings()["watches"] >= self._active and not (
                self._load.gather("troubles")
            )

        if _wait(are_back, pause=0.5):
            cell.add(1000 * (time.monotonic() - began))
        else:
            watching, troubles = self._nodes.readings()["watches"], self._load.gather("troubles")
            causes = "".join(f"; {cause}" for cause, _ in Counter(troubles).most_common(1))
            cell.fail(f"only {watching:,} of {self._active:,} devices watch{causes}")
        self._close(cell)

    def _close(self, cell: Cell) -> None:
        keys: list[Keys] = self._load.ask("keys")
        failures = [failure for each in keys for failure in each.failures]
        losses = [event.event for event in self._news.read() if event.event in _LOSSES]
        cell.record(
            memory_bytes=self._nodes.memory_bytes(),
            keys=sum(each.agreed for each in keys),
            failed_keys=len(failures),
            losses=len(losses),
        )
        for failure in failures:
            cell.fail(f"a key request failed: {failure}")
        for loss in losses:
            cell.fail(f"the audit log says: {loss}")


def _wait(condition: Callable[[], object], pause: float = 0.2) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True
