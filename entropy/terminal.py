"""Tables and a progress bar for the terminal."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from entropy.report import Progress
from entropy.verdict import CAVEAT
from entropy.view import Section

_COLOURS = {"pass": "green", "fail": "bold red", "inconclusive": "yellow", "skipped": "dim"}


def show(sections: Iterable[Section]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    # A file's name is text, never markup. A pipe has no edge at which to wrap.
    width = None if sys.stdout.isatty() else 110
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    for section in sections:
        heading = Text.assemble((section.title, "bold"), f": {section.summary}\n")
        console.print(heading, soft_wrap=True)
        for table in section.tables:
            grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
            for header, align in zip(table.headers, table.align, strict=True):
                grid.add_column(
                    header, justify="left" if align == "<" else "right", overflow="fold"
                )
            for row in table.rows:
                grid.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in row))
            console.print(Text(table.title, "italic"), grid, "")
        for note in section.notes:
            console.print(note, soft_wrap=width is not None)
        verdict = (section.verdict, _COLOURS[section.verdict])
        console.print(Text.assemble("Verdict: ", verdict, f"; {section.reason}.\n"))
    console.print(CAVEAT, soft_wrap=True)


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
