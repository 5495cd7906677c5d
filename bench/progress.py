"""Progress on standard error, drawn between runs so that it never competes with one."""

import sys
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

REDRAW_SECONDS = 0.2


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def track[T](steps: Sequence[T], label: str) -> Iterator[T]:
    """Yield `steps` under a progress bar; in a log, print one line instead."""
    if not sys.stderr.isatty():
        note(f"{label} (runs: {len(steps)})")
        yield from steps
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=len(steps))
        drawn = time.monotonic()
        for step in steps:
            yield step
            bar.advance(task)
            if time.monotonic() - drawn > REDRAW_SECONDS:
                bar.refresh()
                drawn = time.monotonic()
