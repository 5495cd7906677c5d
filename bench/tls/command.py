"""`bench tls`: its options, and the loop that fills its cells."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from bench import options, progress, remote
from bench.cell import Cell
from bench.errors import UsageError
from bench.net import NetworkPath
from bench.session import Session
from bench.tls import contenders
from bench.tls.contenders import Contender
from bench.tls.ends import REAL, SIZE_ONLY
from bench.tls.library import find_libssl
from bench.tls.rig import Far, Rig, RunFailed
from bench.tls.serving import Servers
from bench.tls.sweep import CONNECTIONS_IN_A_ROW, LINUX_INITCWND, Setting, Sweep, announce
from bench.tls.view import sections
from bench.tls.workers import OpenSsl

__all__ = ["add_options", "check", "run", "sections", "serve"]

MAX_SIZE = 10**12
MAX_CLIENTS = 64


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


def _pair(text: str) -> tuple[str, str]:
    group, slash, sig = text.partition("/")
    if not slash:
        raise ValueError(f"{text!r} is not GROUP/SIG, such as X25519MLKEM768/mldsa65")
    return contenders.group_named(group.strip()), contenders.signature_named(sig.strip())


def _provider(text: str) -> str | Path:
    return Path(text) if Path(text).suffix or "/" in text else text


def add_options(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group(
        "what to connect with", "Lists are comma-separated; every combination is a cell."
    )
    what.add_argument(
        "--group",
        type=_list_of(contenders.group_named),
        metavar="LIST",
        help=f"key exchange: {', '.join(contenders.KNOWN_GROUPS)}",
    )
    what.add_argument(
        "--sig",
        type=_list_of(contenders.signature_named),
        metavar="LIST",
        help=f"authentication: {', '.join(contenders.KNOWN_SIGNATURES)}. After a signature, "
        f"{contenders.CACHED} leaves out the intermediate, and {contenders.RESUMED} resumes",
    )
    what.add_argument(
        "--contender", type=_list_of(_pair), metavar="LIST", help="chosen pairs, as GROUP/SIG"
    )
    what.add_argument("--mutual", action="store_true", help="the client shows a chain too")
    what.add_argument("--no-intermediate", action="store_true", help="the root signs each leaf")
    what.add_argument("--no-ska", action="store_true", help="do not add SKA's contender")
    what.add_argument(
        "--size",
        type=_list_of(parse_size),
        metavar="LIST",
        help="bytes to download, such as 0,50KiB,2MB,1GB (default: 0)",
    )
    for flag, least, most, summary in (
        ("--pad", 0, 100, "dummy certificates of 1 kB each to add to the server's chain"),
        ("--initcwnd", 1, 1000, f"TCP's initial window, in segments (default: {LINUX_INITCWND})"),
        ("--clients", 1, MAX_CLIENTS, "clients at once; adds handshakes a second"),
    ):
        numbers = _list_of(options.number(int, least, most))
        what.add_argument(flag, type=numbers, metavar="LIST", help=summary)
    what.add_argument(
        "--connections",
        type=options.number(int, 1, 10_000),
        metavar="N",
        help="that each client makes in a run, one after another "
        f"(default: 1, or {CONNECTIONS_IN_A_ROW} with --clients)",
    )
    own = parser.add_argument_group("your own OpenSSL")
    own.add_argument("--openssl", type=Path, metavar="DIR", help="where it is installed")
    own.add_argument(
        "--provider",
        type=options.list_of(_provider),
        metavar="LIST",
        help="providers to load into it, by name or path, such as oqsprovider",
    )
    options.add_network(parser)
    options.add_hosts(parser)
    options.add_runs(parser)
    parser.add_argument(
        "--timeout",
        type=options.number(float, 0.1, 3600),
        default=60.0,
        metavar="SECONDS",
        help="a connection fails after this long without progress (default: 60)",
    )


def _openssl(args: argparse.Namespace) -> OpenSsl:
    if args.provider and not args.openssl:
        raise UsageError(
            "the shipped OpenSSL cannot load a --provider. Name the one that the provider was "
            "built for, with --openssl."
        )
    libssl = find_libssl(args.openssl) if args.openssl else None
    return OpenSsl(libssl, tuple(map(str, args.provider or ())))


def check(sweeps: Sequence[argparse.Namespace]) -> None:
    planned = list(map(Sweep.of, sweeps))
    wanted: dict[OpenSsl, dict[Contender, None]] = {}
    for args, sweep in zip(sweeps, planned, strict=True):
        if args.ticket and sweep.networks:
            raise UsageError(
                "two hosts are joined by a real network, whose interfaces are never touched. "
                "Leave out --ticket, or the network options and --initcwnd."
            )
        wanted.setdefault(_openssl(args), {}).update(dict.fromkeys(sweep.contenders))
    size_only: dict[str, None] = {}
    for openssl, entrants in wanted.items():
        with Rig(openssl=openssl) as rig:
            for entrant in entrants:
                support = rig.support(entrant)
                size_only |= {name: None for name in support if support[name] == SIZE_ONLY}
                if entrant.pad_kb:
                    rig.prepare(entrant)
    if size_only:
        progress.note(
            f"Only the bytes of {', '.join(size_only)} are imitated, as no liboqs that has them "
            "is installed (see docs/measuring/tls.md)."
        )
    progress.note(announce(planned, sweeps[0].replicates))


def serve(args: argparse.Namespace) -> None:
    openssl = _openssl(args)

    @contextmanager
    def open_calls(listen: str) -> Iterator[remote.Calls]:
        with Servers(openssl, listen, public=args.serve) as servers:
            yield servers.calls()

    remote.serve(args, open_calls)


def run(args: argparse.Namespace, session: Session) -> None:
    sweep = Sweep.of(args)
    with ExitStack() as stack:
        path = stack.enter_context(NetworkPath()) if sweep.networks else None
        far, facts = None, {"emulator": "none"}
        if args.ticket:
            other = stack.enter_context(remote.connect(args.ticket))
            far = Far(other.host, other.call)
            facts |= {f"server_{name}": other.machine[name] for name in ("cpu", "cores", "commit")}
            facts["server_host"] = other.host
        rig = stack.enter_context(Rig(path, far, _openssl(args), args.timeout))
        # Warm up while the path is still ideal. What fails here will fail again, and be counted.
        for entrant in sweep.contenders:
            with suppress(RunFailed):
                rig.warm_up(entrant, max(sweep.clients))
        session.machine["versions"]["tls"] = rig.versions["client"]
        facts |= {f"{end}_tls": version for end, version in rig.versions.items()}
        facts["providers"] = ", ".join(Path(each).stem for each in args.provider or ())

        def prepare(setting: Setting) -> dict[str, Any]:
            if path is None:
                return facts
            path.set_initcwnd(setting.window)
            return facts | path.shape(setting.network)

        for setting in sweep.settings():
            cells = [_cell(session, rig, sweep, each, setting) for each in sweep.contenders]
            entrants = dict(zip(map(id, cells), sweep.contenders, strict=True))
            step = partial(_step, rig, entrants, setting, sweep.connections)
            place = f"{setting.network}, initcwnd {setting.window}" if path else "no emulator"
            label = f"{place}, {setting.size:,} B, clients: {setting.clients}"
            session.measure(cells, step, sweep.runs, label, partial(prepare, setting))


def _cell(session: Session, rig: Rig, sweep: Sweep, entrant: Contender, setting: Setting) -> Cell:
    # What is as usual is left out, so that a cell is still the one of an earlier release's file.
    unusual: dict[str, int] = {} if entrant.intermediate else {"no_intermediate": True}
    if sweep.connections > 1 or max(sweep.clients) > 1:
        unusual |= {"clients": setting.clients, "connections": sweep.connections}
    cell = session.cell(
        "tls",
        group=entrant.group,
        sig=entrant.sig,
        mutual=entrant.mutual,
        pad_kb=entrant.pad_kb,
        size_bytes=setting.size,
        initcwnd=setting.window if sweep.networks else None,
        **setting.network.params,
        **unusual,
    )
    support = rig.support(entrant)
    reasons = [
        f"{name} is its bytes alone"
        if how == SIZE_ONLY
        else f"{name} is its bytes, and its work done by liboqs"
        for name, how in support.items()
        if how != REAL
    ]
    cell.stand_in = "; ".join(reasons) or None
    cell.info["size_only"] = SIZE_ONLY in support.values()
    return cell


def _step(
    rig: Rig, entrants: dict[int, Contender], setting: Setting, count: int, cell: Cell
) -> None:
    burst = rig.burst(entrants[id(cell)], setting.size, setting.clients, count)
    for measures in burst.connections:
        cell.add(measures.pop("handshake_ms"), **measures)
    for reason in burst.failures:
        cell.fail(reason)
    cell.record(**burst.overall)
