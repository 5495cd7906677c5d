"""Plots as images, in one style and with one colour for each contender."""

import io
from collections.abc import Iterable
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from ska_kit.document import Plot

if TYPE_CHECKING:
    from matplotlib.typing import MarkerType

WIDTH_INCHES = 8.0
# Okabe and Ito's palette, then four of Tol's. Colour-blind readers can tell them apart.
PALETTE = (
    *("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000"),
    *("#332288", "#999933", "#882255", "#44AA99"),
)
# Their number is prime to the palette's, so a colour that comes round again has a new marker.
_MARKERS = "os^Dv<>PX"
_NO_DATES = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
REFERENCE = "#555555"
"""For what is not a contender, such as a published or an ideal value."""
_slots = {"classic": 0, "quantum": 1, "hybrid": 2, "diverse": 3}

_met = list(_slots)
"""The schemes, and the names that were not reserved. No two of them share a style."""


class Style(NamedTuple):
    colour: str
    marker: MarkerType


def reserve(*names: str) -> None:
    """Fix the styles of a family of contenders, so that they are the same in every report."""
    _slots.update((name, slot) for slot, name in enumerate(names) if name not in _slots)


def style(name: str, beside: Iterable[str] = ()) -> Style:
    """A new name gets a style that none of the names `beside` it has, and keeps it."""
    if name not in _slots:
        taken = {_slots.get(other) for other in beside} | {_slots[each] for each in _met}
        _met.append(name)
        _slots[name] = next(slot for slot in count() if slot not in taken)
    slot = _slots[name]
    return Style(PALETTE[slot % len(PALETTE)], _MARKERS[slot % len(_MARKERS)])


def render(plot: Plot, kind: str, width: float = WIDTH_INCHES) -> bytes:
    """Return a `png`, `svg` or `pdf` image that is `width` inches wide."""
    import matplotlib.style
    from matplotlib.figure import Figure

    points = min(max(1.25 * width, 7.5), 9.5)
    settings = {
        "font.size": points,
        "axes.titlesize": points,
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.formatter.useoffset": False,
        "grid.color": "#e6e6e6",
        "legend.frameon": False,
        "savefig.dpi": 200,
        "svg.hashsalt": "ska",
        # Publishers refuse the default, Type 3 fonts.
        "pdf.fonttype": 42,
        # A dollar sign in a user's name is not a formula.
        "text.parse_math": False,
    }
    image = io.BytesIO()
    with matplotlib.style.context(["default", settings]):
        figure = Figure(figsize=(width, 1.4 + 0.28 * width), layout="constrained")
        plot.draw(figure)
        figure.savefig(image, format=kind, metadata=_NO_DATES.get(kind))
    return image.getvalue()
