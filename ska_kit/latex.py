"""Tables as LaTeX floats. They need the packages booktabs and graphicx."""

import re
from collections.abc import Sequence

from ska_kit.document import Table, printable

PREAMBLE = "% Needs \\usepackage{booktabs,graphicx}.\n"
ROWS_PER_FLOAT = 36
_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
_ESCAPES = str.maketrans(
    {
        **{special: f"\\{special}" for special in "#$%&_{}"},
        # After a line break, these would be read as its arguments.
        **{special: f"{{{special}}}" for special in "[]*"},
        **dict(zip("<>|", (r"\textless{}", r"\textgreater{}", r"\textbar{}"), strict=True)),
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "†": r"\textsuperscript{\dag}",
        "≤": r"$\le$",
        "≥": r"$\ge$",
        "χ": r"$\chi$",
        "π": r"$\pi$",
    }
)


def text(words: str) -> str:
    escaped = printable(words).translate(_ESCAPES)
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", escaped).replace("--", "-{}-")


def table(source: Table, caption: str, label: str) -> str:
    """A table that is too wide is scaled to the line, and one that is too long is continued."""
    columns = "".join("lr"[source.holds_figures(n)] for n in range(len(source.headers)))
    floats = []
    for start in range(0, max(len(source.rows), 1), ROWS_PER_FLOAT):
        lines = [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{text(caption)}{' (continued)' if start else ''}}}",
            *([] if start else [rf"\label{{tab:{label}}}"]),
            rf"{_FIT}{{\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            _row(source.headers),
            r"\midrule",
            *map(_row, source.rows[start : start + ROWS_PER_FLOAT]),
            r"\bottomrule",
            r"\end{tabular}}",
            *([rf"\par\smallskip{{\footnotesize {text(source.note)}\par}}"] if source.note else []),
            r"\end{table}",
        ]
        floats.append("\n".join(lines))
    return PREAMBLE + "\n\n".join(floats) + "\n"


def _row(cells: Sequence[str]) -> str:
    return " & ".join(map(text, cells)) + r" \\"
