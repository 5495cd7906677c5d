"""`bench tls`: its options, and the loop that fills its cells."""

import argparse
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from decimal import Decimal
from itertools import product
from typing import Any

from bench import options, progress
from bench.errors import UsageError
from bench.net import Conditions, NetworkPath
from bench.results import Results
from bench.tls import contenders, plan
from bench.tls.contenders import SKA_PSK as PSK
from bench.tls.contenders import Contender
from bench.tls.plan import LINUX_INITCWND, Sweep
from bench.tls.rig import Rig, RunFailed
from bench.tls.studies import STUDIES
from bench.tls.view import sections

__all__ = ["add_options", "run", "sections"]

DEFAULT_RUNS = 30
MAX_SIZE = 10**12
HYBRID = "X25519MLKEM768"
DEFAULT_PAIRS = [("X25519", "p256"), (HYBRID, "p256"), (HYBRID, "mldsa65")]
# The PSK makes the connection quantum-safe, so the smallest key exchange will do.
SKA_CONTENDER = Contender("X25519", PSK)
_SET_BY_PRESETS = (
    "group", "sig", "mutual", "size", "pad", "initcwnd", "rtt", "loss", "rate", "jitter"
)  # fmt: skip


def parse_size(text: str) -> int:
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmg])(i?))?b?", text.lower()):
        count, prefix, binary = match.groups()
        size = Decimal(count) * (1024 if binary else 1000) ** " kmg".index(prefix or " ")
        if size <= MAX_SIZE:
            return int(size)
    raise ValueError(f"{text!r} is not a size up to 1000GB, such as 0, 1500, 50KiB or 2MB")


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def item(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return options.list_of(item)


def add_options(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group(
        "what to connect with", "Lists are comma-separated; every combination is a cell."
    )
    what.add_argument(
        "--group",
        type=_list_of(contenders.group_named),
        metavar="LIST",
        help=f"key exchange: {', '.join(contenders.GROUPS)}",
    )
    what.add_argument(
        "--sig",
        type=_list_of(contenders.signature_named),
        metavar="LIST",
        help=f"authentication: {', '.join(contenders.KNOWN_SIGNATURES)}",
    )
    what.add_argument("--mutual", action="store_true", help="the client shows a chain too")
    what.add_argument(
        "--size",
        type=_list_of(parse_size),
        metavar="LIST",
        help="bytes to download, such as 0,50KiB,2MB,1GB (default: 0)",
    )
    what.add_argument(
        "--pad",
        type=_list_of(options.number(int, 0, 100)),
        metavar="KB",
        help="dummy certificates of 1 kB each to add to the server's chain",
    )
    what.add_argument(
        "--initcwnd",
        type=_list_of(options.number(int, 1, 1000)),
        metavar="LIST",
        help=f"TCP's initial congestion window, in segments (default: {LINUX_INITCWND})",
    )
    what.add_argument("--no-ska", action="store_true", help=f"do not add the {PSK} contender")
    options.add_network(parser)
    parser.add_argument("--preset", type=options.one_of(STUDIES), help=", ".join(STUDIES))
    parser.add_argument("--quick", action="store_true", help="the preset's quick form")
    parser.add_argument("--dry-run", action="store_true", help="only say how long it would take")
    options.add_runs(parser, default=None)
    parser.add_argument(
        "--timeout",
        type=options.number(float, 0.1, 3600),
        default=60.0,
        metavar="SECONDS",
        help="a run fails after this long without progress (default: 60)",
    )


def _own_sweep(args: argparse.Namespace) -> Sweep:
    pairs = DEFAULT_PAIRS
    if args.group or args.sig:
        pairs = list(product(args.group or [HYBRID], args.sig or ["p256"]))
    entrants = dict.fromkeys(
        Contender(group, sig) if sig == PSK else Contender(group, sig, args.mutual, pad)
        for (group, sig), pad in product(pairs, args.pad or [0])
    )
    networks = options.conditions(args) or ([Conditions()] if args.initcwnd else [])
    windows = args.initcwnd or [LINUX_INITCWND]
    return Sweep("", list(entrants), networks, DEFAULT_RUNS, args.size or [0], windows)


def sweeps_for(args: argparse.Namespace) -> list[Sweep]:
    if args.preset:
        if given := [name for name in _SET_BY_PRESETS if getattr(args, name)]:
            raise UsageError(f"--preset sets --{given[0]} itself. Leave out one of the two.")
        sweeps = STUDIES[args.preset].sweeps(args.quick)
    elif args.quick:
        raise UsageError(f"--quick needs a --preset: {', '.join(STUDIES)}")
    else:
        sweeps = [_own_sweep(args)]

    def complete(sweep: Sweep) -> Sweep:
        entrants = list(sweep.contenders)
        if not (args.no_ska or any(entrant.sig == PSK for entrant in entrants)):
            entrants.append(SKA_CONTENDER)
        return replace(sweep, contenders=entrants, runs=args.runs or sweep.runs)

    return [complete(sweep) for sweep in sweeps]


def run(args: argparse.Namespace, results: Results) -> None:
    sweeps = sweeps_for(args)
    entrants = list(dict.fromkeys(each for sweep in sweeps for each in sweep.contenders))
    progress.note(plan.announce(sweeps))
    if args.dry_run:
        return
    with ExitStack() as stack:
        link = (
            stack.enter_context(NetworkPath()) if any(sweep.networks for sweep in sweeps) else None
        )
        rig = stack.enter_context(Rig(link, timeout=args.timeout))
        # Warm up while the link is still ideal. What fails here will fail again, and be counted.
        for entrant in entrants:
            with suppress(RunFailed):
                rig.warm_up(entrant)
        results.machine["versions"]["tls"] = rig.versions["client"]
        for sweep in sweeps:
            _measure(sweep, rig, link, args.preset, results)


def _measure(
    sweep: Sweep, rig: Rig, link: NetworkPath | None, study: str | None, results: Results
) -> None:
    shaped, checked = None, {"emulator": "none"}
    for network, window, size in sweep.settings():
        if link:
            if network != shaped:
                shaped, checked = network, link.shape(network)
            link.set_initcwnd(window)
        cells = {}
        for entrant in sweep.contenders:
            cells[entrant] = cell = results.cell(
                "tls",
                study=study,
                sweep=sweep.name or None,
                group=entrant.group,
                sig=entrant.sig,
                mutual=entrant.mutual,
                pad_kb=entrant.pad_kb,
                size_bytes=size,
                initcwnd=window if link else None,
                **network.params,
            )
            cell.info |= checked | {"size_only": set(rig.support(entrant).values()) != {"real"}}
        label = f"{network}, initcwnd {window}" if link else "loopback"
        for entrant in progress.interleave(sweep.contenders, sweep.runs, f"{label}, {size:,} B"):
            try:
                measures = rig.connect(entrant, size)
            except RunFailed as failure:
                cells[entrant].fail(str(failure))
            else:
                cells[entrant].add(measures.pop("handshake_ms"), **measures)
        results.save()
