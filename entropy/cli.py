"""The `entropy` command."""

import argparse
import gc
import json
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from io import BufferedReader
from pathlib import Path
from typing import Any

from entropy.sample import FORMATS, MAX_INPUT_BYTES, MAX_KEY_BYTES, MAX_SYMBOL_BITS, InputError
from entropy.store import IN_MEMORY, PIECE, Data, File, Spool, StorageError
from entropy.supervisor import complain, supervise
from ska_kit.document import Section, printable

Json = dict[str, Any]

_KIT = ("jinja2", "matplotlib", "numba", "numpy", "pydivsufsort", "rich", "scipy")
_LONG_WORK_BYTES = 10_000
_MAX_RUNS = 1000
_EXIT = "Exit status: 1 if a verdict is fail, 2 if there is an error and so no verdict, else 0."
_FILE_OPTIONS = ("format", "column", "bits_per_symbol", "key_size", "key_type")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    if missing := [name for name in _KIT if find_spec(name) is None]:
        remedy = 'run `pip install ".[kit]"` in a clone of the project'
        return complain(f"{', '.join(missing)} not installed; {remedy}")
    return supervise(partial(_run, args))


def _run(args: argparse.Namespace) -> int:
    # The products here are small, and BLAS threads would only spin beside our own.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # While one thread loads Numba, the other must not wait 5 ms after every array operation.
    sys.setswitchinterval(0.0002)
    gc.set_threshold(100_000)  # Importing Numba makes many objects and little garbage.
    try:
        document = args.run(args)
    except (InputError, StorageError) as error:
        return complain(str(error))
    return 1 if document["verdict"] == "fail" else 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="entropy", description="Score keys and random data.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, run: Callable[..., Json], summary: str, description: str
    ) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=description, epilog=_EXIT)
        own.set_defaults(run=run)
        own.add_argument("--json", action="store_true", help="print JSON in place of tables")
        own.add_argument(
            "--format",
            choices=FORMATS,
            metavar="NAME",
            help=f"one of {', '.join(FORMATS)} (default: the narrowest that fits)",
        )
        own.add_argument(
            "--column",
            metavar="NAME",
            help="a table's column, by heading or number from 1, or a JSON field",
        )
        own.add_argument(
            "--bits-per-symbol",
            type=_whole_number(MAX_SYMBOL_BITS),
            metavar="N",
            help="each byte, or each decimal number, is one symbol of N bits",
        )
        return own

    report = command(
        "report",
        _report,
        "score files, or the material of real key agreements",
        "Score keys with ent's figures, NIST SP 800-22 and NIST SP 800-90B. "
        "With no FILE, run real key agreements on throwaway keys and score their material. "
        "For a raw noise source, see also `entropy iid` and `entropy restart`.",
    )
    report.add_argument(
        "files", nargs="*", metavar="FILE", help="data to score; - is standard input"
    )
    report.add_argument(
        "--key-size",
        type=_whole_number(MAX_KEY_BYTES),
        metavar="BYTES",
        help="treat the data as keys of this size (default: one per line)",
    )
    report.add_argument(
        "--key-type",
        metavar="TYPE",
        help="the structure of bare keys, such as x25519-public; the report suggests one",
    )
    report.add_argument("--html", type=Path, metavar="FILE", help="also write a page with plots")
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
    iid = command(
        "iid",
        _iid,
        "test whether a noise source's symbols are IID",
        "Run the permutation and chi-square tests of NIST SP 800-90B section 5, as ea_iid does.",
    )
    iid.add_argument("file", metavar="FILE", help="the symbols; - is standard input")
    restart = command(
        "restart",
        _restart,
        "test whether a noise source keeps its entropy across restarts",
        "Run the restart test of NIST SP 800-90B section 3.1.4, as ea_restart does.",
    )
    restart.add_argument("file", metavar="FILE", help="1,000 symbols from each of 1,000 restarts")
    restart.add_argument(
        "claimed", type=float, metavar="H_I", help="the claimed min-entropy, in bits per symbol"
    )
    restart.add_argument("--iid", action="store_true", help="the source is claimed to be IID")

    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] != ["report"]:
        return parser.parse_args(words)
    args = report.parse_intermixed_args(words[1:])
    if args.files and (args.runs or args.scheme):
        report.error("--runs and --scheme are for key agreements; leave out FILE to run those")
    for option in _FILE_OPTIONS:
        if not args.files and getattr(args, option):
            report.error(
                f"--{option.replace('_', '-')} describes a FILE; name one, or - for standard input"
            )
    if args.key_type and args.bits_per_symbol:
        report.error("--key-type and --bits-per-symbol both say which bits are random; give one")
    if args.files.count("-") > 1:
        report.error("standard input can be read only once")
    if str(args.html) == "-":
        report.error("--html needs the name of a file")
    return args


def _whole_number(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {most:,}")
        return int(text)

    return parse


def _report(args: argparse.Namespace) -> Json:
    from entropy import verdict, view

    if args.html:
        _check_page_path(args.html, args.files)
    if args.files:
        document = _score_files(args)
        sections = [view.of_input(scored) for scored in document["inputs"]]
    else:
        document = _score_agreements(args)
        sections = [view.of_input(document["pool"]), view.of_agreements(document)]
    _show(args, document, sections, verdict.CAVEAT)
    if args.html:
        from entropy import plots
        from ska_kit import page

        for section, scored in zip(
            sections, document.get("inputs") or [document["pool"]], strict=False
        ):
            section.plots = plots.input_plots(scored)
        if not args.files:
            sections.reverse()
            sections[0].plots = plots.agreement_plots(document)
        try:
            args.html.write_text(
                page.render("Entropy report", sections, [verdict.CAVEAT]), encoding="utf-8"
            )
        except OSError as error:
            raise InputError(f"cannot write {args.html}: {error.strerror}") from None
    return document


def _score_files(args: argparse.Namespace) -> Json:
    from entropy import report, verdict
    from entropy.decode import decode
    from entropy.progress import progress_bar

    options = {option: getattr(args, option) for option in _FILE_OPTIONS}
    samples, inputs = [], []
    with progress_bar() as progress:
        # Read everything first, so that a mistake in the last file costs no waiting.
        for name in args.files:
            with _reading(name, partial(progress, f"Reading {printable(name)}")) as content:
                samples.append(decode(content, **options))
        for name, sample in zip(args.files, samples, strict=True):
            if len(sample.data) < _LONG_WORK_BYTES:
                scored = report.score(sample)
            else:
                advance = partial(progress, f"Scoring {printable(name)}")
                advance(0)
                scored = report.score(sample, progress=advance)
            inputs.append({"name": name, **scored.to_json()})
    return {
        "version": report.FORMAT_VERSION,
        "verdict": verdict.worst(scored["verdict"] for scored in inputs),
        "caveat": verdict.CAVEAT,
        "inputs": inputs,
    }


def _score_agreements(args: argparse.Namespace) -> Json:
    from entropy import agreements
    from entropy.progress import progress_bar
    from ska.errors import SkaError

    try:
        with progress_bar() as progress:
            return agreements.score_agreements(
                args.scheme or agreements.SCHEMES, args.runs or agreements.RUNS, progress
            )
    except SkaError as error:
        raise InputError(str(error)) from None


def _iid(args: argparse.Namespace) -> Json:
    from entropy import source_view
    from entropy.sp800_90b import iid

    document = _test_source(args, "iid", iid.assess)
    document["verdict"] = "pass" if document["iid"]["is_iid"] else "fail"
    _show(args, document, [source_view.of_iid(document)])
    return document


def _restart(args: argparse.Namespace) -> Json:
    from entropy import source_view
    from entropy.sp800_90b import restart

    document = _test_source(
        args,
        "restart",
        lambda data, width, bar: restart.assess(data, width, args.claimed, args.iid, bar),
    )
    document["verdict"] = "fail" if document["restart"]["failed"] else "pass"
    _show(args, document, [source_view.of_restart(document)])
    return document


def _test_source(args: argparse.Namespace, name: str, test: Callable[..., Any]) -> Json:
    from entropy import report
    from entropy.decode import decode_symbols
    from entropy.progress import progress_bar

    with progress_bar() as progress:
        advance = partial(progress, f"Testing {printable(args.file)}")
        with _reading(args.file, advance) as content:
            data, width = decode_symbols(content, args.format, args.column, args.bits_per_symbol)
        advance(0)
        result = test(data, width, advance)
    return {
        "version": report.FORMAT_VERSION,
        "name": args.file,
        "symbols": len(data),
        "bits_per_symbol": width,
        name: asdict(result),
    }


def _show(
    args: argparse.Namespace, document: Json, sections: list[Section], footer: str = ""
) -> None:
    if args.json:
        print(json.dumps(document, indent=2, allow_nan=False))
    else:
        from ska_kit import terminal

        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        terminal.show(sections, footer)
    sys.stdout.flush()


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


@contextmanager
def _reading(name: str, progress: Callable[[float], None]) -> Iterator[Data]:
    """Yield a file's content, and name the file in any error that comes of decoding it."""
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            content = _content(file, progress)
        try:
            yield content
        finally:
            if isinstance(content, File):
                content.progress = None
    except (OSError, InputError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        source = "standard input" if name == "-" else printable(name)
        raise InputError(f"cannot read {source}: {cause}") from None


def _content(file: BufferedReader, progress: Callable[[float], None]) -> Data:
    status, spool = os.fstat(file.fileno()), Spool()
    too_long = InputError(
        f"it is over {MAX_INPUT_BYTES >> 30} GiB; score a part, as with `head -c 1G`"
    )
    if stat.S_ISCHR(status.st_mode) and not file.isatty() and file.peek(1):
        raise InputError("it is a device, which may never end; score a part, as with `head -c 10M`")
    if stat.S_ISREG(status.st_mode) and (size := status.st_size - file.tell()) > IN_MEMORY:
        if size > MAX_INPUT_BYTES:
            raise too_long
        return File(file.fileno(), size, file.tell(), progress)
    while piece := file.read(PIECE):
        spool.write(piece)
        if len(spool) > MAX_INPUT_BYTES:
            raise too_long
        if len(spool) > IN_MEMORY:
            progress(0)  # A pipe does not say how long it is.
    return spool.finish()
