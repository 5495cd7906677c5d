"""A report as plain data. All of its text may come from users, so no renderer reads markup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OUTCOMES = ("pass", "fail", "inconclusive", "skipped")
"""Words that are shown in colour as a verdict, or alone in a table's cell."""


@dataclass
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    """How many leading columns name the row."""
    remarks: int = 0
    """How many trailing columns hold words. The columns between hold figures."""
    note: str = ""
    """A footnote, which goes wherever the table goes."""

    def holds_figures(self, column: int) -> bool:
        return self.labels <= column < len(self.headers) - self.remarks


@dataclass
class Plot:
    name: str
    """The stem of the image's file name."""
    caption: str
    draw: Callable[[Figure], object]
    """Draws on the figure that it is given."""


class Verdict(NamedTuple):
    outcome: str
    reason: str


@dataclass
class Section:
    title: str
    method: str = ""
    """How the figures were measured. The terminal leaves it out."""
    tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Findings and warnings, shown under the tables."""
    summary: str = ""
    """A few words that follow the title."""
    verdict: Verdict | None = None


def printable(text: str) -> str:
    """Spell out control codes and undecodable bytes, as a file's name may hold them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
