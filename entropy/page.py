"""The report as one HTML file that needs no script and no network."""

import base64
import io
from collections.abc import Iterable

import jinja2
from matplotlib.figure import Figure

from entropy.verdict import CAVEAT
from entropy.view import Section


def render(parts: Iterable[tuple[Section, dict[str, Figure]]]) -> str:
    """Return the page for sections, each with its figures by title."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("entropy", "."), autoescape=True, trim_blocks=True
    )
    environment.filters["svg_url"] = _svg_url
    return environment.get_template("page.html").render(parts=parts, caveat=CAVEAT)


def _svg_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
