"""`bench paper`: every experiment of the SKA paper, set beside its published figures."""

import argparse
from types import ModuleType

from bench import machine, options, progress
from bench.agreement import multiuser, network, published, stages, trial
from bench.agreement import run as whole
from bench.net import NetworkPath, Unavailable
from bench.results import Results

USERS = "5,10,15,20,25"
QUICK_USERS = "5,25"

overview = published.overview


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quick", action="store_true", help="a rough pass of about two minutes, with few runs"
    )
    options.add_runs(parser, default=None)
    options.add_server(parser, profile="paper")


def run(args: argparse.Namespace, results: Results) -> None:
    def perform(experiment: ModuleType, runs: int, *flags: str) -> None:
        parser = argparse.ArgumentParser()
        experiment.add_options(parser)
        own = parser.parse_args(["--runs", str(runs), *flags])
        own.scheme, own.profile, own.kms = args.scheme, args.profile, args.kms
        experiment.run(own, results)

    trial.gnu_time()
    emulate = _can_emulate(results)
    runs = args.runs or (5 if args.quick else 30)
    perform(whole, runs)
    perform(stages, runs)
    _score_entropy(args, runs, results)

    # One release is already a run of each of its users.
    rounds = max(1, runs // 5)
    # The paper doubled the cores from 2 to 4; a smaller machine doubles from 1.
    cores = len(machine.usable_cores())
    fewer, more = ("2", "4") if cores >= 4 else ("1", "2")
    if cores == 1 or not machine.CAN_CONFINE:
        perform(multiuser, rounds, "--processes", "-n", QUICK_USERS if args.quick else USERS)
    elif args.quick:
        perform(multiuser, rounds, "--processes", "-n", QUICK_USERS, "--cpus", more)
        perform(multiuser, rounds, "--processes", "-n", "5", "--cpus", fewer)
    else:
        perform(multiuser, rounds, "--processes", "-n", USERS, "--cpus", f"{fewer},{more}")
    if emulate:
        perform(network, args.runs or (1 if args.quick else runs), "--mode", "process")


def _can_emulate(results: Results) -> bool:
    try:
        NetworkPath().close()
    except Unavailable as error:
        results.extras["skipped"] = f"The network cells are skipped: {error}"
        progress.note(results.extras["skipped"])
        return False
    return True


def _score_entropy(args: argparse.Namespace, runs: int, results: Results) -> None:
    from entropy.agreements import score_agreements

    progress.note("Entropy of the key material")
    results.extras["entropy"] = score_agreements(args.scheme, runs)
    results.save()
