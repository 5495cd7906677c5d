"""The command line of every command that measures: from its words to a plan, and to tables."""

import argparse
import os
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path

from bench import experiments, options, progress, runner, study, view
from bench.errors import BenchError, UsageError
from bench.experiments import EXPERIMENTS
from bench.plan import REPLICATES, Parser, Plan, Sweep
from bench.results import Results
from ska_kit import terminal

SCHEME_FILE = Path("bench.toml")
_PLAN_OPTIONS = "file", "preset", "quick", "sweep", "replicates", "scheme_file"


def add_options(parser: argparse.ArgumentParser) -> None:
    plan = parser.add_argument_group("experiment files", "Other options override the file's.")
    plan.add_argument("--file", type=Path, help="take the sweeps from this experiment file")
    presets = study.presets()
    plan.add_argument(
        "--preset", type=options.one_of(presets), metavar="NAME", help=", ".join(presets)
    )
    plan.add_argument("--quick", action="store_true", help="the file's rough, short form")
    plan.add_argument(
        "--sweep", type=options.list_of(str), metavar="LIST", help="only the sweeps of these names"
    )
    plan.add_argument(
        "--scheme-file",
        type=Path,
        metavar="FILE",
        help=f"a TOML file whose [schemes.NAME] define your own (default: {SCHEME_FILE})",
    )
    run = parser.add_argument_group("running")
    run.add_argument(
        "--replicates",
        type=options.number(int, 1, study.MAX_REPLICATES),
        metavar="N",
        help=f"fresh processes among which each cell's runs are shared (default: {REPLICATES})",
    )
    run.add_argument("--dry-run", action="store_true", help="check and list the sweeps, only")
    run.add_argument("--json", action="store_true", help="print the result file, not tables")
    run.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the result file (default: bench-results/COMMAND-TIME.json)",
    )
    run.add_argument("--resume", type=Path, metavar="FILE", help="add the runs that FILE lacks")
    run.add_argument(
        "--force",
        action="store_true",
        help="let -o replace a file, or --resume go on although machine or versions differ",
    )


def main(command: str, parser: Parser, words: list[str]) -> None:
    if {"-h", "--help"} & set(words):
        _help(command, parser)
    if command == "study" and words and not words[0].startswith("-"):
        words = ["--file", *words]
    common = Parser(prog=parser.prog, add_help=False, allow_abbrev=False)
    add_options(common)
    args, overrides = common.parse_known_args(words)
    file = args.resume or args.output
    with runner.locked(file) if file and not args.dry_run else nullcontext():
        _measure(command, args, overrides)


def _measure(command: str, args: argparse.Namespace, overrides: list[str]) -> None:
    if args.resume:
        results, plan = _resumed(command, args, overrides)
        runner.check(plan, _options(plan, resuming=True))
    else:
        plan = _plan(command, args, overrides)
        if getattr(first := plan.options()[0], "serve", None):
            with runner.stops_unwind():
                experiments.module(plan.sweeps[0].command).serve(first)
            return
        runner.check(plan, _options(plan, resuming=False))
        results = runner.begin(command, plan, args.output, args.force or args.dry_run)
    if args.dry_run:
        for sweep in plan.sweeps:
            named = f"{sweep.name}: " if sweep.name else ""
            progress.note(named + shlex.join(["bench", sweep.command, *sweep.words]))
        if plan.overrides and plan.study:
            progress.note(f"Overridden by: {shlex.join(plan.overrides)}")
        return
    try:
        runner.carry_out(results, plan)
    finally:
        if not results.is_empty and results.path.exists():
            results = Results.load(results.path)
            _show(results, args.json)
    _judge(results)


def _help(command: str, parser: Parser) -> None:
    if command in EXPERIMENTS:
        experiments.module(command).add_options(parser)
    else:
        parser.epilog = "Any option of a sweep's own command applies to every sweep that has it."
        options.add_runs(parser, default=None)
        options.add_server(parser)
    add_options(parser)
    parser.parse_args(["--help"])


def _options(plan: Plan, resuming: bool) -> list[argparse.Namespace]:
    return [argparse.Namespace(**vars(args), resuming=resuming) for args in plan.options()]


def _plan(command: str, args: argparse.Namespace, overrides: list[str]) -> Plan:
    preset = args.preset or ("paper" if command == "paper" else None)
    if preset and args.file:
        raise UsageError(f"--file and the preset {preset} both give the sweeps. Leave out one.")
    if file := args.file or (preset and study.presets()[preset]):
        plan = study.read(file, command if command in EXPERIMENTS else None, args.quick)
    elif command not in EXPERIMENTS:
        raise UsageError("name an experiment file: bench study FILE")
    elif args.quick or args.sweep:
        flag = "--quick" if args.quick else "--sweep"
        raise UsageError(f"{flag} needs a --file, or a --preset: {', '.join(study.presets())}")
    else:
        plan = Plan([Sweep(command)])
    if args.sweep:
        names = list(dict.fromkeys(sweep.name or "" for sweep in plan.sweeps))
        if unknown := [name for name in args.sweep if name not in names]:
            raise UsageError(f"there is no sweep {unknown[0]!r}. Choose from: {', '.join(names)}")
        plan.sweeps = [sweep for sweep in plan.sweeps if sweep.name in args.sweep]
    plan.overrides, plan.working_folder = overrides, os.getcwd()
    plan.replicates = args.replicates or plan.replicates

    sweeps = plan.options()
    plan.replicates = min(
        plan.replicates, max(getattr(each, "runs", None) or plan.replicates for each in sweeps)
    )
    wanted = {name for each in sweeps for name in getattr(each, "scheme", None) or ()}
    undefined = wanted - {*options.BUILT_IN_SCHEMES, *map(str.lower, plan.schemes)}
    if args.scheme_file or (undefined and SCHEME_FILE.exists()):
        more = study.read_schemes(args.scheme_file or SCHEME_FILE)
        plan.schemes = plan.schemes | more if args.scheme_file else more | plan.schemes
    return plan


def _resumed(command: str, args: argparse.Namespace, overrides: list[str]) -> tuple[Results, Plan]:
    if args.output and args.output.resolve() != args.resume.resolve():
        raise UsageError("--resume adds to its own file. Leave out -o, or resume a copy.")
    results, plan = runner.take_up(args.resume, args.force)
    if results.command != command:
        raise UsageError(f"{args.resume} is resumed by `bench {results.command} --resume`")
    asked = overrides or any(getattr(args, name) for name in _PLAN_OPTIONS)
    if asked and _plan(command, args, overrides) != plan:
        raise UsageError(
            f"{args.resume} was begun with other options. Give none, and it goes on with its own."
        )
    return results, plan


def _show(results: Results, as_json: bool) -> None:
    if as_json:
        print(results.to_json())
    else:
        terminal.show(view.sections_for(results))
    print(*results.warnings, f"Results are in {results.path}", sep="\n", file=sys.stderr)


def _judge(results: Results) -> None:
    """Some failures are a finding, but a cell with nothing else is a broken run."""
    for cell in results.cells:
        if not cell.samples_ms:
            raise BenchError(f"every run of {cell.label} failed: {cell.errors[0]}")
    for cell in results.skipped:
        if not cell.has_runs:
            raise BenchError(f"{cell.label} was skipped: {next(iter(cell.skipped.values()))}")
