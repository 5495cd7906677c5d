"""Entrants that take turns, so that whatever else the machine does falls on them all."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import progress
from bench.baselines.programs import MissingError, ProgramError
from bench.net import Unavailable
from bench.results import Cell
from bench.session import Session
from bench.tls.rig import RunFailed
from ska import SkaError

Step = Callable[[Cell], object]


def timed(work: Callable[[], object], keys: int = 0) -> Step:
    """A step that times all of `work`, which makes `keys` keys."""

    def step(cell: Cell) -> None:
        start = time.perf_counter()
        work()
        elapsed = (time.perf_counter() - start) * 1000
        cell.add(elapsed, **({"per_key_ms": elapsed / keys} if keys else {}))

    return step


@dataclass(frozen=True)
class _Entrant:
    cell: Cell
    step: Step
    repeats: int
    warm_up: bool

    def attempt(self, cell: Cell) -> None:
        try:
            self.step(cell)
        except (ProgramError, RunFailed, SkaError) as error:
            cell.fail(str(error))


class Race:
    """One part of `bench peers`. What `stack` holds lasts until the part has run."""

    def __init__(self, session: Session, part: str, stack: ExitStack, scratch: Path) -> None:
        self.stack, self._scratch = stack, scratch
        self._session, self._part = session, part
        self._entrants: list[_Entrant] = []
        self._missing: dict[str, str] = {}

    def folder(self, name: str) -> Path:
        (self._scratch / name).mkdir()
        return self._scratch / name

    def add(
        self, work: str, step: Step, repeats: int = 1, *, warm_up: bool = True, **params: Any
    ) -> None:
        """Enter `step`, to run `repeats` times in each round."""
        cell = self._session.cell("peers", part=self._part, work=work, **params)
        self._entrants.append(_Entrant(cell, step, repeats, warm_up))

    @contextmanager
    def optional(self, *works: str) -> Iterator[None]:
        """If the block lacks a program or a privilege, say so, and go on without its `works`."""
        try:
            yield
        except (MissingError, Unavailable) as error:
            entered = {entrant.cell.params["work"] for entrant in self._entrants}
            self._missing |= {work: str(error) for work in works if work not in entered}
            progress.note(f"Missing: {error}")

    def run(self, rounds: int, facts: dict[str, Any]) -> None:
        entrants = {id(entrant.cell): entrant for entrant in self._entrants}

        def warm_up() -> dict[str, Any]:
            for entrant in self._entrants:
                if entrant.warm_up:
                    entrant.attempt(Cell("warm-up", entrant.cell.params))
            return facts | {"missing": self._missing}

        def turn(cell: Cell) -> None:
            for _ in range(entrants[id(cell)].repeats):
                entrants[id(cell)].attempt(cell)

        cells = [entrant.cell for entrant in self._entrants]
        self._session.measure(cells, turn, rounds, self._part, warm_up)
