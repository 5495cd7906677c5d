"""The `bench` command. It imports only what the subcommand needs."""

import importlib
import os
import sys
from collections.abc import Sequence

from bench.errors import exit_status
from bench.experiments import EXPERIMENTS
from bench.plan import Parser

STUDIES = {
    "study": "run every sweep of an experiment file: bench study FILE",
    "paper": "reproduce every figure of the SKA paper",
}
# These work on result files, and provide `add_options(parser)` and `main(args)`.
TOOLS = {
    "report": "turn result files into an HTML page, CSV, LaTeX or images",
    "compare": "say which differences between two result files are real",
}


def main(argv: Sequence[str] | None = None) -> int:
    os.environ["no_proxy"] = "*"  # A proxy would be measured along with the server.
    return exit_status(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))


def _dispatch(argv: list[str]) -> None:
    from ska import __version__

    summaries = {name: summary for name, (_, summary) in EXPERIMENTS.items()} | STUDIES | TOOLS
    top = Parser(prog="bench", description="Measure SKA on this machine.")
    top.add_argument("--version", action="version", version=f"bench {__version__}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in summaries.items():
        commands.add_parser(name, help=summary)
    name = top.parse_args(argv[:1]).command
    parser = Parser(prog=f"bench {name}", description=summaries[name])
    if name in TOOLS:
        tool = importlib.import_module(f"bench.{name}")
        tool.add_options(parser)
        tool.main(parser.parse_intermixed_args(argv[1:]))
    else:
        from bench import measure

        measure.main(name, parser, argv[1:])
