"""Observers that time the stages of an agreement."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ska.protocol.observer import Observer


def series_name(side: str, stage: str) -> str:
    return f"{side}_{stage.replace(' ', '_')}_ms"


class StageTimer(Observer):
    """Adds up the stages of one device. Key material is ignored."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.record(name, (time.perf_counter() - start) * 1000)

    def record(self, stage: str, ms: float) -> None:
        name = series_name("device", stage)
        self.totals[name] = self.totals.get(name, 0.0) + ms


class StageLog(StageTimer):
    """Appends a server worker's stages to a file that all workers share."""

    def __init__(self, path: Path) -> None:
        self._log = os.open(path, os.O_WRONLY | os.O_APPEND)

    def record(self, stage: str, ms: float) -> None:
        os.write(self._log, f"{series_name('server', stage)} {ms:.6f}\n".encode())
