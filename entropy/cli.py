"""The `entropy` command."""

import argparse
import gc
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from entropy.sample import FORMATS, MAX_INPUT_BYTES, InputError, Sample

Json = dict[str, Any]

_KIT = ("jinja2", "matplotlib", "numba", "numpy", "pydivsufsort", "rich", "scipy")
_LONG_WORK_BYTES = 10_000
_MAX_RUNS = 1000


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    if missing := [name for name in _KIT if find_spec(name) is None]:
        remedy = 'run `pip install ".[kit]"` in a clone of the project'
        return _complain(f"{', '.join(missing)} not installed; {remedy}", 1)
    # The products here are small, and BLAS threads would only spin beside our own.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # While one thread loads Numba, the other must not wait 5 ms after every array operation.
    sys.setswitchinterval(0.0002)
    gc.set_threshold(100_000)  # Importing Numba makes many objects and little garbage.
    try:
        return _report(args)
    except InputError as error:
        return _complain(str(error), 2)
    except KeyboardInterrupt:
        return _complain("interrupted", 128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        gc.freeze()  # Spares the interpreter from collecting them all on its way out.


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="entropy", description="Score keys and random data.")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser(
        "report",
        help="score files, or the material of real key agreements",
        description="Score keys with ent's figures, NIST SP 800-22 and NIST SP 800-90B. "
        "With no FILE, run real key agreements on throwaway keys and score their material.",
        epilog="Exit status: 1 if a verdict is fail, 2 for unreadable input, else 0.",
    )
    report.add_argument(
        "files", nargs="*", metavar="FILE", help="data to score; - is standard input"
    )
    report.add_argument("--json", action="store_true", help="print JSON in place of tables")
    report.add_argument("--html", type=Path, metavar="FILE", help="also write a page with plots")
    files = report.add_argument_group("with FILE")
    files.add_argument("--format", choices=FORMATS, help="default: the narrowest that fits")
    files.add_argument(
        "--key-size",
        type=_whole_number(MAX_INPUT_BYTES),
        metavar="BYTES",
        help="treat the data as keys of this size (default: one per line)",
    )
    agreements = report.add_argument_group("with no FILE")
    agreements.add_argument(
        "--runs", type=_whole_number(_MAX_RUNS), metavar="N", help="per scheme (default: 30)"
    )
    agreements.add_argument(
        "--scheme",
        action="extend",
        type=lambda names: names.split(","),
        metavar="NAME[,NAME]",
        help="default: hybrid, quantum and classic",
    )
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] != ["report"]:
        return parser.parse_args(words)
    args = report.parse_intermixed_args(words[1:])
    if args.files and (args.runs or args.scheme):
        report.error("--runs and --scheme are for key agreements; leave out FILE to run those")
    if not args.files and (args.format or args.key_size):
        report.error("--format and --key-size describe a FILE; name one, or - for standard input")
    if args.files.count("-") > 1:
        report.error("standard input can be read only once")
    return args


def _whole_number(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {most:,}")
        return int(text)

    return parse


def _report(args: argparse.Namespace) -> int:
    from entropy import terminal, view

    if args.html:
        _check_page_path(args.html, args.files)
    # Read everything first, so that a mistake in the last file costs no waiting.
    samples = [(name, _read(name, args.format, args.key_size)) for name in args.files]
    if samples:
        document = _score_files(samples)
        sections = [view.of_input(scored) for scored in document["inputs"]]
    else:
        from entropy import agreements
        from ska.errors import SkaError

        # However the run is stopped, the throwaway server and its keys must go too.
        for stop in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(stop, signal.default_int_handler)
        try:
            with terminal.progress_bar() as progress:
                document = agreements.score_agreements(
                    args.scheme or agreements.SCHEMES, args.runs or agreements.RUNS, progress
                )
        except SkaError as error:
            return _complain(str(error), 1)
        sections = [view.of_input(document["pool"]), view.of_agreements(document)]

    if args.json:
        print(json.dumps(document, indent=2, allow_nan=False))
    else:
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        terminal.show(sections)
    sys.stdout.flush()
    if args.html:
        from entropy import page, plots

        if samples:
            parts = zip(sections, map(plots.input_figures, document["inputs"]), strict=True)
        else:
            figures = [plots.agreement_figures(document), plots.input_figures(document["pool"])]
            parts = zip(sections[::-1], figures, strict=True)
        try:
            args.html.write_text(page.render(parts), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {args.html}: {error.strerror}") from None
    return 1 if document["verdict"] == "fail" else 0


def _check_page_path(path: Path, inputs: Sequence[str]) -> None:
    """`entropy report --html keys.bin` is an easy slip, and must not destroy the keys."""
    try:
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"cannot write {path}: --html needs a file in a folder that exists")
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                is_page = path.suffix in (".html", ".htm") or file.read(9).lower() == b"<!doctype"
            if not is_page or any(os.path.exists(name) and path.samefile(name) for name in inputs):
                raise InputError(f"--html would overwrite {path}; give the page a new name")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _read(name: str, format: str | None, key_size: int | None) -> Sample:
    from entropy.decode import decode
    from entropy.view import printable

    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            too_long = os.fstat(file.fileno()).st_size > MAX_INPUT_BYTES
            content = b"" if too_long else file.read(MAX_INPUT_BYTES + 1)
        if too_long or len(content) > MAX_INPUT_BYTES:
            limit = MAX_INPUT_BYTES >> 20
            raise InputError(f"it is over {limit} MiB; score a part, as with `head -c 10M`")
        return decode(content, format, key_size)
    except (OSError, InputError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        source = "standard input" if name == "-" else printable(name)
        raise InputError(f"cannot read {source}: {cause}") from None


def _score_files(samples: Sequence[tuple[str, Sample]]) -> Json:
    from entropy import report, terminal, verdict, view

    inputs = []
    with terminal.progress_bar() as progress:
        for name, sample in samples:
            if len(sample.data) < _LONG_WORK_BYTES:
                scored = report.score(sample)
            else:
                advance = partial(progress, f"Scoring {view.printable(name)}")
                advance(0)
                scored = report.score(sample, progress=advance)
            inputs.append({"name": name, **scored.to_json()})
    return {
        "version": report.FORMAT_VERSION,
        "verdict": verdict.worst(scored["verdict"] for scored in inputs),
        "caveat": verdict.CAVEAT,
        "inputs": inputs,
    }


def _complain(message: str, status: int) -> int:
    print(f"entropy: {message}", file=sys.stderr)
    return status
