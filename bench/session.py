"""What an experiment measures with: one sweep, in one replicate."""

from collections.abc import Callable, Sequence
from typing import Any

from bench import progress
from bench.net import CheckFailed
from bench.results import Cell, Results


class Session:
    def __init__(
        self, results: Results, replicate: int = 0, replicates: int = 1, sweep: str | None = None
    ) -> None:
        self._results, self._replicates, self._sweep = results, replicates, sweep
        self.replicate = replicate
        self.machine, self.extras = results.machine, results.extras
        self.skipped_any = False

    @property
    def cells(self) -> list[Cell]:
        """Every cell of the file that has a run, whichever replicate made it."""
        return self._results.cells

    def cell(self, experiment: str, **params: Any) -> Cell:
        named = {"sweep": self._sweep} if self._sweep else {}
        cell = self._results.cell(experiment, **named | params)
        cell.replicate = self.replicate
        return cell

    def share(self, runs: int) -> range:
        """Which of a cell's runs fall to this replicate."""
        return range(self.replicate, runs, self._replicates)

    def measure(
        self,
        cells: Sequence[Cell],
        step: Callable[[Cell], object],
        runs: int,
        label: str,
        prepare: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        """Call `step` for each run that `cells` lack of this replicate's share of `runs`.

        The cells take turns in rotating order, so that drift hits all alike. `prepare` is called
        first, if there is work, and returns facts for the cells to record.
        """
        cells = list({id(cell): cell for cell in cells}.values())
        turns = [
            cell
            for done in range(len(self.share(runs)))
            for cell in _rotated(cells, self.replicate + done)
            if done >= cell.turns.get(self.replicate, 0)
        ]
        if not turns:
            return
        if self._replicates > 1:
            label = f"[{self.replicate + 1}/{self._replicates}] {label}"
        try:
            facts = prepare()
        except CheckFailed as error:
            progress.note(f"{label}: skipped, as {error}")
            self.skipped_any = True
            for cell in turns:
                cell.skipped[self.replicate] = str(error)
        else:
            for cell in cells:
                cell.info |= facts
                cell.skipped.pop(self.replicate, None)
            for cell in progress.track(turns, label):
                step(cell)
                cell.turns[self.replicate] = cell.turns.get(self.replicate, 0) + 1
        self.save()

    def save(self) -> None:
        self._results.save()


def _rotated(cells: Sequence[Cell], by: int) -> list[Cell]:
    return [cells[(by + place) % len(cells)] for place in range(len(cells))]
