"""Sections as one HTML file that needs no script and no network."""

import base64
from collections.abc import Sequence

import jinja2

from ska_kit import figures
from ska_kit.document import OUTCOMES, Plot, Section, printable


def render(title: str, sections: Sequence[Section], intro: Sequence[str] = ()) -> str:
    """In `intro`, methods and notes, words between backticks are set as code."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ska_kit", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"svg_url": _svg_url, "printable": printable}
    template = environment.get_template("page.html")
    return template.render(title=title, sections=sections, intro=intro, outcomes=OUTCOMES)


def _svg_url(plot: Plot) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(figures.render(plot, "svg")).decode()
