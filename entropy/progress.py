"""A progress bar for the terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from entropy.report import Progress


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Show progress on standard error, from the first report of any, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda label, share: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=1)

    def update(label: str, share: float) -> None:
        bar.update(task, description=label, completed=min(share, 0.99))
        bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
