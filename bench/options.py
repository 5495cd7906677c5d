"""Options that several experiments share."""

import argparse
import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from bench.net import Conditions
from ska.common.addresses import Address, read_address
from ska.errors import SkaError
from ska.protocol import scheme

SCHEMES = ("classic", "quantum", "hybrid")
DEFAULT_SCHEMES = list(SCHEMES)
BUILT_IN_SCHEMES = tuple(scheme.SCHEMES)


def scheme_order(name: str) -> int:
    return (*SCHEMES, name).index(name)


def number[N: (int, float)](kind: type[N], low: float, high: float) -> Callable[[str], N]:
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


def list_of[T](item: Callable[[str], T]) -> Callable[[str], list[T]]:
    """An argparse type for a comma-separated list. Repeats are dropped."""
    return lambda text: list(dict.fromkeys(item(part.strip()) for part in text.split(",")))


def add_counts(parser: argparse.ArgumentParser, *counts: tuple[str, int, int, int, str]) -> None:
    """Each has a flag, a default, a least and a greatest value, and a summary."""
    for flag, default, least, most, summary in counts:
        parser.add_argument(
            flag,
            type=number(int, least, most),
            default=default,
            metavar="N",
            help=f"{summary} (default: %(default)s)",
        )


def add_runs(parser: argparse.ArgumentParser, default: int | None = 30) -> None:
    parser.add_argument(
        "--runs",
        type=number(int, 1, 1_000_000),
        default=default,
        metavar="N",
        help="runs per cell" + (f" (default: {default})" if default else ""),
    )


def argon2_cost(text: str) -> str:
    """An argparse type for passes, memory and lanes. It gives them as `3/65536/4`, in KiB."""
    form = r"(\d{1,9}) */ *(\d{1,9}) *(?:([kmg])ib)? */ *(\d{1,9})"
    if not (match := re.fullmatch(form, text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not PASSES/MEMORY/LANES, such as 3/64MiB/4")
    passes, memory, prefix, lanes = match.groups()
    kib = int(memory) * 1024 ** "kmg".index(prefix or "k")
    try:
        return "/".join(map(str, scheme.Cost(int(passes), kib, int(lanes)).check()))
    except SkaError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_schemes(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--scheme",
        type=list_of(str.lower),
        default=DEFAULT_SCHEMES,
        metavar="LIST",
        help=f"{', '.join(BUILT_IN_SCHEMES)} or your own (default: {','.join(SCHEMES)})",
    )


def add_server(parser: argparse.ArgumentParser) -> None:
    """Add the options that shape the throwaway server."""
    group = parser.add_argument_group(
        "the server", "Lists are comma-separated; every combination is a cell."
    )
    add_schemes(group)
    group.add_argument(
        "--shares",
        type=list_of(number(int, scheme.MIN_SHARES, scheme.MAX_SHARES)),
        metavar="LIST",
        help="numbers of shares, which take the scheme's KEMs in turn (default: the scheme's)",
    )
    group.add_argument(
        "--profile",
        choices=("default", "paper"),
        default="default",
        help="Argon2id cost and certificate type, as in `ska init`",
    )
    group.add_argument(
        "--argon2",
        type=list_of(argon2_cost),
        metavar="LIST",
        help="costs as PASSES/MEMORY/LANES, such as 1/64KiB/1,3/64MiB/4 (default: the profile's)",
    )
    group.add_argument(
        "--vault",
        type=list_of(one_of(("embedded", "cosmian"))),
        metavar="LIST",
        help="embedded or cosmian (default: cosmian with --kms, or else embedded)",
    )
    group.add_argument(
        "--kms", type=Path, metavar="FILE", help="use this Cosmian KMS, as in `ska init --kms`"
    )


def _address(text: str) -> Address:
    try:
        return read_address(text)
    except SkaError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_hosts(parser: argparse.ArgumentParser) -> None:
    """Add the options of `bench.remote`."""
    group = parser.add_argument_group("two hosts")
    group.add_argument(
        "--serve",
        type=_address,
        metavar="HOST:PORT",
        help="be the serving side, which the other host reaches at this port and the next",
    )
    group.add_argument(
        "--listen", metavar="IP", help="with --serve, the address to bind, if it is not HOST"
    )
    group.add_argument(
        "--ticket",
        type=Path,
        metavar="FILE",
        help="measure the serving side that wrote this file (--serve writes bench.ticket)",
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
