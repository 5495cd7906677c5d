"""Options that several experiments share."""

import argparse
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from bench.net import Conditions

T = TypeVar("T")
N = TypeVar("N", int, float)

SCHEMES = ("classic", "quantum", "hybrid")
DEFAULT_SCHEMES = list(SCHEMES)


def scheme_order(name: str) -> int:
    return (*SCHEMES, name).index(name)


def number(kind: type[N], low: float, high: float) -> Callable[[str], N]:
    """An argparse type for a number from `low` to `high`."""

    def parse(text: str) -> N:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        noun = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} from {low:.10g} to {high:.10g}")

    return parse


def one_of(names: Iterable[str]) -> Callable[[str], str]:
    """An argparse type for one of `names`, in any letter case."""
    known = {name.lower(): name for name in names}

    def parse(text: str) -> str:
        if text.lower() not in known:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(known.values())}")
        return known[text.lower()]

    return parse


def list_of(item: Callable[[str], T]) -> Callable[[str], list[T]]:
    """An argparse type for a comma-separated list. Repeats are dropped."""
    return lambda text: list(dict.fromkeys(item(part.strip()) for part in text.split(",")))


def add_runs(parser: argparse.ArgumentParser, default: int | None = 30) -> None:
    parser.add_argument(
        "--runs",
        type=number(int, 1, 1_000_000),
        default=default,
        metavar="N",
        help="runs per cell" + (f" (default: {default})" if default else ""),
    )


def add_server(parser: argparse.ArgumentParser, profile: str = "default") -> None:
    """Add `--scheme` (a list), `--profile` and `--kms`, which shape the throwaway server."""
    parser.add_argument(
        "--scheme",
        type=list_of(one_of([*SCHEMES, "diverse"])),
        default=DEFAULT_SCHEMES,
        metavar="LIST",
        help=f"schemes to measure (default: {','.join(SCHEMES)})",
    )
    parser.add_argument(
        "--profile",
        choices=("default", "paper"),
        default=profile,
        help="Argon2id cost and certificate type (default: %(default)s)",
    )
    parser.add_argument(
        "--kms", type=Path, metavar="FILE", help="use this Cosmian KMS, as in `ska init --kms`"
    )


def add_network(parser: argparse.ArgumentParser) -> None:
    """Add `--rtt`, `--loss`, `--rate` and `--jitter`; read them with `conditions`."""
    group = parser.add_argument_group(
        "emulated network", "Each takes a comma-separated list; every combination is a cell."
    )
    for flag, unit, low, high, summary in (
        ("--rtt", "MS", 0, 10_000, "added round trip"),
        ("--loss", "PCT", 0, 90, "packets lost, in each direction"),
        ("--rate", "MBIT", 0.01, 100_000, "bandwidth, in each direction"),
        ("--jitter", "MS", 0, 10_000, "the round trip varies by up to this much either way"),
    ):
        group.add_argument(flag, type=list_of(number(float, low, high)), metavar=unit, help=summary)


def conditions(args: argparse.Namespace) -> list[Conditions]:
    """Every combination of the network options; empty if none was given."""
    if not (args.rtt or args.loss or args.rate or args.jitter):
        return []
    axes = (args.rtt or [0.0], args.loss or [0.0], args.rate or [None], args.jitter or [0.0])
    return list(itertools.starmap(Conditions, itertools.product(*axes)))
