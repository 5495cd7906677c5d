"""The `bench` command.

Each subcommand is a module, imported only when it is asked for. An experiment provides:

    add_options(parser)     declare its options; `--json` and `-o` are added here
    run(args, results)      measure, filling cells from `results.cell(...)`
    sections(cells)         turn its cells into tables and plots, for terminal and report alike

A tool works on result files, and provides `add_options(parser)` and `main(args)`.
"""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from bench.errors import BenchError
from ska.errors import SkaError

EXPERIMENTS = {
    "run": ("bench.agreement.run", "time a whole agreement, as a call and as a process"),
    "stages": ("bench.agreement.stages", "time each stage of an agreement"),
    "multiuser": ("bench.agreement.multiuser", "enrol many users at once"),
    "network": ("bench.agreement.network", "enrol under delay, loss and limited bandwidth"),
    "paper": ("bench.agreement.paper", "reproduce every figure of the SKA paper"),
    "tls": ("bench.tls.command", "weigh SKA against post-quantum TLS 1.3"),
    "primitives": ("bench.primitives", "time KEMs and signatures"),
    "agent": ("bench.agent", "time key delivery through the agent"),
    "peers": ("bench.baselines.command", "measure other systems beside SKA"),
}
TOOLS = {
    "report": ("bench.report", "turn result files into an HTML page, CSV or images"),
    "compare": ("bench.compare", "say which differences between two result files are real"),
}
KIT = {"jinja2", "matplotlib", "numba", "numpy", "psutil", "rich", "scipy"}
INTERRUPTED = 128 + signal.SIGINT


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in KIT:
            raise
        _complain(f'{error.name} is missing. In a clone of SKA, run: pip install ".[kit]"')
    except BenchError as error:
        _complain(str(error))
        return error.exit_code
    except (SkaError, OSError) as error:
        _complain(str(error))
    except KeyboardInterrupt:
        _complain("interrupted")
        return INTERRUPTED
    return 1


def _complain(message: str) -> None:
    print(f"bench: {message}", file=sys.stderr)


def _dispatch(argv: list[str]) -> int:
    from ska import __version__

    parser = _Parser(prog="bench", description="Measure SKA on this machine.")
    parser.add_argument("--version", action="version", version=f"bench {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module_name, summary) in (EXPERIMENTS | TOOLS).items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = importlib.import_module(module_name)
            module.add_options(command)
            if name in EXPERIMENTS:
                _add_output_options(command)
    args = parser.parse_args(argv)
    if args.command in TOOLS:
        module.main(args)
        return 0
    return _measure(module, args)


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result file, not tables")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the result file (default: bench-results/COMMAND-TIME.json)",
    )


def _measure(experiment: ModuleType, args: argparse.Namespace) -> int:
    from bench import view
    from bench.results import Results
    from ska_kit import terminal

    results = Results.start(args)
    # Unwind as for Ctrl-C, so that servers stop and results are kept.
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, signal.default_int_handler)
        experiment.run(args, results)
        results.status = "complete"
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if results.cells:
            results.save()
            if args.json:
                print(results.to_json())
            else:
                terminal.show(view.sections_for(results))
            print(*results.warnings, f"Results are in {results.path}", sep="\n", file=sys.stderr)
    # Some failures are a finding; a cell with nothing else is a broken run.
    for cell in results.cells:
        if cell.failures and not cell.samples_ms:
            raise BenchError(f"every run of {cell.label} failed: {cell.errors[0]}")
    return 0
