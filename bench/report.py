"""`bench report`: result files as one self-contained HTML page, CSV and images."""

import argparse
import csv
import io
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench import progress, stats, view
from bench.errors import UsageError
from bench.results import Cell, Results, check_writable, loaded
from ska_kit import figures, page


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULTS", help="result files")
    for flags, metavar, summary in (
        (["-o", "--output"], "FILE", "the HTML page (default: beside the first result file)"),
        (["--csv"], "FILE", "one row of statistics per cell"),
        (["--samples-csv"], "FILE", "one row per raw sample"),
        (["--png"], "DIR", "every plot as a PNG image"),
        (["--svg"], "DIR", "every plot as an SVG image"),
    ):
        parser.add_argument(*flags, type=Path, metavar=metavar, help=summary)
    parser.add_argument("--json", action="store_true", help="print each cell's statistics")


def main(args: argparse.Namespace) -> None:
    with loaded(*args.results) as runs:
        _report(runs, args)


def _report(runs: Sequence[Results], args: argparse.Namespace) -> None:
    html = args.output
    if not (html or args.csv or args.samples_csv or args.png or args.svg or args.json):
        html = args.results[0].with_suffix(".html")
    if html and html.suffix.lower() in (".csv", ".png", ".svg"):
        raise UsageError(f"-o names the HTML page; use --{html.suffix[1:].lower()} for {html}")
    for path in filter(None, (html, args.csv, args.samples_csv)):
        check_writable(path)
        if path.exists() and any(map(path.samefile, args.results)):
            raise UsageError(f"{path} is one of the result files. Name another output file.")

    cells = [cell for run in runs for cell in run.cells]
    if args.json:
        print(json.dumps([summary(cell) for cell in cells], indent=2))
    if args.csv:
        _write(args.csv, _csv([summary(cell) for cell in cells]))
    if args.samples_csv:
        _write(args.samples_csv, _csv([row for cell in cells for row in _samples(cell)]))
    if html or args.png or args.svg:
        parts = [(run, view.sections_for(run)) for run in runs]
        if html:
            _write(html, _html(parts))
        for kind in ("png", "svg"):
            if folder := getattr(args, kind):
                _write_images(folder, kind, parts)


def summary(cell: Cell) -> dict[str, Any]:
    figures: dict[str, float] = {}
    for name, estimate in (("median", stats.median), ("mean", stats.mean), ("p95", stats.p95)):
        keys = f"{name}_ms", f"{name}_low_ms", f"{name}_high_ms"
        figures |= dict(zip(keys, estimate(cell.samples_ms), strict=True))
    figures |= {f"median_{name}": stats.median(each).value for name, each in cell.series.items()}
    return {
        "experiment": cell.experiment,
        **cell.params,
        "emulator": cell.info.get("emulator"),
        "runs": len(cell.samples_ms) + cell.failures,
        "failures": cell.failures,
        **{name: None if math.isnan(value) else round(value, 6) for name, value in figures.items()},
    }


def _samples(cell: Cell) -> Iterator[dict[str, Any]]:
    identity = {"experiment": cell.experiment, **cell.params}
    measures: dict[str, Sequence[object]] = {"elapsed_ms": cell.samples_ms, **cell.series}
    measures["failure"] = cell.errors
    for name, values in measures.items():
        for index, value in enumerate(values):
            yield {**identity, "measure": name, "index": index, "value": value}


def _csv(rows: Sequence[dict[str, Any]]) -> bytes:
    def inert(value: Any) -> Any:
        """Spreadsheets would run text that starts like a formula."""
        risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if risky else value

    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(inert, columns))
    writer.writerows([inert(row.get(name)) for name in columns] for row in rows)
    return text.getvalue().encode()


def _html(parts: Sequence[tuple[Results, list[view.Section]]]) -> bytes:
    intro = [warning for run, _ in parts for warning in run.warnings]
    sections = [section for _, own in parts for section in own]
    for run, _ in parts:
        facts = [[name, str(value)] for name, value in (run.machine | run.settings).items()]
        table = view.Table("", ["Fact", "Value"], facts, labels=2)
        sections.append(view.Section(f"Machine and settings of {run.path.name}", tables=[table]))
    return page.render("SKA benchmark report", sections, intro).encode()


def _write_images(
    folder: Path, kind: str, parts: Sequence[tuple[Results, list[view.Section]]]
) -> None:
    names: list[str] = []
    for _, sections in parts:
        for plot in (plot for section in sections for plot in section.plots):
            # A name may hold a cell's parameters, which must not steer the path.
            name = "".join(letter if letter.isalnum() else "-" for letter in plot.name)
            names.append(name)
            repeat = f"_{names.count(name)}" if names.count(name) > 1 else ""
            _write(folder / f"{name}{repeat}.{kind}", figures.render(plot, kind))


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    progress.note(f"Wrote {path}")
