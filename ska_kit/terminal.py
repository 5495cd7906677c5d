"""Sections as text on standard output."""

import sys
from collections.abc import Iterable, Iterator

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from ska_kit.document import OUTCOMES, Section, Table, printable

PIPE_COLUMNS = 160
_GAP = 2
_COLOURS = dict(zip(OUTCOMES, ("green", "bold red", "yellow", "dim"), strict=True))


def show(sections: Iterable[Section], footer: str = "") -> None:
    piped = not sys.stdout.isatty()
    console = Console(highlight=False, width=PIPE_COLUMNS if piped else None)

    def say(*parts: Text) -> None:
        # A pipe has no edge at which to wrap.
        console.print(Text.assemble(*parts), soft_wrap=piped)

    for section in sections:
        if not (section.tables or section.notes or section.verdict):
            continue
        say(_text(section.title, "bold"), _text(section.summary and f": {section.summary}"))
        say()
        for table in section.tables:
            if table.title:
                say(_text(table.title, "italic"))
            for grid in _grids(table, console.width):
                console.print(grid, "")
            if table.note:
                say(_text(table.note), Text("\n"))
        for note in section.notes:
            say(_text(note))
        if verdict := section.verdict:
            say(Text("Verdict: "), _cell(verdict.outcome), _text(f"; {verdict.reason}."))
        if section.notes or section.verdict:
            say()
    if footer:
        say(_text(footer))


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def _cell(words: str) -> Text:
    return _text(words, _COLOURS.get(words, ""))


def _grids(table: Table, width: int) -> Iterator[rich.table.Table]:
    """Cut a table that is too wide into several with the same labels, so no figure is folded."""

    def need(column: int) -> int:
        """Words can wrap, so a column of them claims a third of the width at most."""
        cells = ["", *table.headers[column].split(), *(row[column] for row in table.rows)]
        longest = max(map(len, cells))
        return longest if table.holds_figures(column) else min(longest, width // 3)

    needs = list(map(need, range(len(table.headers))))
    labels = list(range(min(table.labels, len(needs))))
    room = width - min(sum(needs[column] + _GAP for column in labels), width // 2)
    parts: list[list[int]] = [[]]
    for column in range(len(labels), len(needs)):
        if parts[-1] and sum(needs[each] + _GAP for each in [*parts[-1], column]) > room:
            parts.append([])
        parts[-1].append(column)
    for part in parts:
        grid = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
        )
        tight = sum(max(needs[each], len(table.headers[each])) + _GAP for each in part) > room
        for column in labels + part:
            figures = table.holds_figures(column)
            grid.add_column(
                _text(table.headers[column]),
                justify="right" if figures else "left",
                overflow="fold",
                width=needs[column] if figures and tight and needs[column] < room else None,
            )
        for row in table.rows:
            grid.add_row(*(_cell(row[column]) for column in labels + part))
        yield grid
