"""The report as one HTML file."""

from collections.abc import Iterable
from dataclasses import replace

from matplotlib.figure import Figure

from entropy.verdict import CAVEAT
from ska_kit import page
from ska_kit.document import Plot, Section


def render(parts: Iterable[tuple[Section, dict[str, Figure]]]) -> str:
    """Return the page for sections, each with its figures by title."""
    sections = [
        replace(section, plots=[_plot(*titled) for titled in figures.items()])
        for section, figures in parts
    ]
    return page.render("Entropy report", sections, [CAVEAT])


def _plot(title: str, figure: Figure) -> Plot:
    return Plot(title, title, lambda _: figure)
