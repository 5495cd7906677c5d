"""`bench report`: result files as one self-contained HTML page, CSV, LaTeX and images."""

import argparse
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench import progress, rows, stats, view
from bench.errors import UsageError
from bench.results import Results, check_writable, loaded
from ska_kit import figures, latex, page

IMAGES = "png", "svg", "pdf"
INCHES = {"in": 1, "cm": 1 / 2.54, "mm": 1 / 25.4, "pt": 1 / 72.27}
WIDTHS = 2.5, 20
METHOD = [
    "Every table and plot is computed from the raw samples in the result files. No outlier is "
    "removed. Failures are counted beside the times, which describe the runs that succeeded.",
    "Brackets and whiskers are 95% confidence intervals. Each cell's runs are shared among fresh "
    "processes, and the intervals include how much those differ.",
    f"A median's interval needs {stats.MIN_SAMPLES} runs, a mean's {stats.MIN_SAMPLES_FOR_MEAN}, "
    "and a 95th percentile 72. What too few runs cannot give is left out, or shown as a dash.",
    "An emulated path joins two network namespaces and uses TCP CUBIC. Each direction gets half of "
    "the round trip and jitter, and the whole loss and rate. The emulator is `netem` or, on a "
    "kernel without it, `tun-relay`, a process that applies the same rule to each IP packet. A "
    "cell is skipped unless its measured round trip is within 1 ms or 5% of the one asked for.",
]


def _width(text: str) -> float:
    match = re.fullmatch(r"(\d{0,4}\.?\d{1,9}) *(in|cm|mm|pt)", text.strip().lower())
    if match and WIDTHS[0] <= (inches := float(match[1]) * INCHES[match[2]]) <= WIDTHS[1]:
        return inches
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a width from {WIDTHS[0]}in to {WIDTHS[1]}in, such as 3.3in, 84mm or 241pt"
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULTS", help="result files")
    for flags, metavar, summary in (
        (["-o", "--output"], "FILE", "the HTML page (default: beside the first result file)"),
        (["--csv"], "FILE", "one row of statistics per cell"),
        (["--samples-csv"], "FILE", "one row per raw sample"),
        (["--latex"], "DIR", "every table as a LaTeX file"),
        *(([f"--{kind}"], "DIR", f"every plot as a {kind.upper()} image") for kind in IMAGES),
    ):
        parser.add_argument(*flags, type=Path, metavar=metavar, help=summary)
    parser.add_argument(
        "--width",
        type=_width,
        default=figures.WIDTH_INCHES,
        help="of the images, such as 3.3in, 84mm or 241pt (default: 8in)",
    )
    parser.add_argument(
        "--overlay", action="store_true", help="put the files' cells in the same tables and plots"
    )
    parser.add_argument(
        "--labels",
        type=lambda text: [label.strip() for label in text.split(",")],
        metavar="LIST",
        help="what to call each file (default: its name)",
    )
    parser.add_argument("--json", action="store_true", help="print each cell's statistics")


def main(args: argparse.Namespace) -> None:
    with loaded(*args.results) as runs, _own_warnings():
        _report(runs, args)


def _report(runs: Sequence[Results], args: argparse.Namespace) -> None:
    html, labels = args.output, _labels(runs, args.labels)
    folders = {kind: path for kind in (*IMAGES, "latex") if (path := getattr(args, kind))}
    if not (html or args.csv or args.samples_csv or folders or args.json):
        html = args.results[0].with_suffix(".html")
    if html and (kind := html.suffix.lower()[1:].replace("tex", "latex")) in (
        "csv",
        "latex",
        *IMAGES,
    ):
        raise UsageError(f"-o names the HTML page; use --{kind} for {html}")
    for path in filter(None, (html, args.csv, args.samples_csv)):
        _check_output(path, args.results)
    for folder in folders.values():
        check_writable(folder / "any file")

    cells = [(run, cell) for run in runs for cell in run.cells]
    if args.json or args.csv:
        skipped = [(run, cell) for run in runs for cell in run.skipped if not cell.has_runs]
        summaries = [rows.summary(*each) for each in cells + skipped]
        if args.json:
            print(json.dumps(summaries, indent=2))
        if args.csv:
            _write(args.csv, rows.as_csv(summaries))
    if args.samples_csv:
        _write(args.samples_csv, rows.as_csv([r for each in cells for r in rows.samples(*each)]))
    if html or folders:
        sections = _sections(runs, labels, args.overlay)
        if html:
            _write(html, _page(runs, labels, sections))
        for kind, folder in folders.items():
            _export(sections, kind, folder, args.width)


def _labels(runs: Sequence[Results], given: list[str] | None) -> list[str]:
    stems = [run.path.stem for run in runs]
    labels = given or (stems if len(set(stems)) == len(runs) else [str(run.path) for run in runs])
    if not len(runs) == len(labels) == len(set(labels) - {""}):
        raise UsageError(f"the {len(runs)} result files need as many different --labels")
    return labels


def _check_output(path: Path, inputs: Sequence[Path]) -> None:
    """Reports can be made again, so they are replaced. Measurements cannot."""
    check_writable(path)
    if path.exists():
        with path.open("rb") as file:
            holds_results = b'"format_version"' in file.read(200).replace(b"\0", b"")
        if holds_results or any(map(path.samefile, inputs)):
            raise UsageError(f"{path} is a result file. Name another output file.")


def _sections(runs: Sequence[Results], labels: list[str], overlay: bool) -> list[view.Section]:
    if len(runs) == 1:
        return view.sections_for(runs[0])

    def of_each(make: view.SectionsOf) -> list[view.Section]:
        return [
            replace(section, title=f"{section.title} ({label})")
            for run, label in zip(runs, labels, strict=True)
            for section in make(run)
        ]

    if not overlay:
        return of_each(view.sections_for)
    cells = [
        replace(cell, params=cell.params | {"file": label}, info=cell.info | {"file_number": n})
        for n, (run, label) in enumerate(zip(runs, labels, strict=True))
        for cell in run.cells
    ]
    return of_each(view.opening) + view.sections_of(cells) + of_each(view.closing)


def _page(runs: Sequence[Results], labels: list[str], sections: list[view.Section]) -> bytes:
    intro, method = [], view.Section("Method", notes=METHOD)
    for run, label in zip(runs, labels, strict=True):
        where = f"{run.machine.get('cores')} cores of {run.machine.get('cpu')}"
        intro += [f"{label}: `bench {run.command}`, {run.started_at}, on {where}.", *run.warnings]
        facts = [
            [name.replace("_", " "), _words(value)]
            for name, value in (run.machine | run.settings).items()
            if value is not None and value is not False
        ]
        method.tables.append(view.Table(f"Machine and settings of {label}", ["", ""], facts, 2))
    return page.render("SKA benchmark report", [*sections, method], intro).encode()


def _words(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {each}" for name, each in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _export(sections: Sequence[view.Section], kind: str, folder: Path, width: float) -> None:
    seen: Counter[str] = Counter()

    def stem(name: str) -> str:
        # A name may hold a cell's parameters, which must not steer the path.
        plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:120]
        seen[plain] += 1
        return f"{plain}_{seen[plain]}" if seen[plain] > 1 else plain

    for section in sections:
        for table in section.tables if kind == "latex" else ():
            caption = ". ".join(filter(None, [section.title, table.title]))
            name = stem(caption)
            _write(folder / f"{name}.tex", latex.table(table, f"{caption}.", name).encode())
        for plot in section.plots if kind in IMAGES else ():
            _write(folder / f"{stem(plot.name)}.{kind}", figures.render(plot, kind, width))


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    progress.note(f"Wrote {path}")


@contextmanager
def _own_warnings() -> Iterator[None]:
    """Two of Matplotlib's warnings are the user's to act on, so they are said in our words."""
    advice = {
        "Glyph": "The plots' font lacks a letter of a name. Use Latin, Greek or Cyrillic.",
        "constrained_layout": "A plot's labels do not fit. Shorten the names, or raise --width.",
    }
    show, said = warnings.showwarning, set()

    def translate(message: Warning | str, *details: Any) -> None:
        if (own := advice.get(str(message).partition(" ")[0])) is None:
            show(message, *details)
        elif own not in said:
            said.add(own)
            progress.note(own)

    with warnings.catch_warnings():
        warnings.showwarning = translate  # type: ignore[assignment]
        yield
