"""The server under measurement: a throwaway one here or on a second host, or one in service."""

import argparse
import itertools
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from bench import options, remote
from bench.agreement import host, setup
from bench.cell import Cell
from bench.errors import BenchError, UsageError
from bench.net import Conditions, NetworkPath
from ska.common.addresses import Address, free_port
from ska.device import Device, invites
from ska.errors import AuthenticationFailed, InputError, KeyUnavailable
from ska.protocol import shares
from ska.protocol.observer import NOBODY, Observer
from ska.protocol.scheme import Scheme

USED = "used"


class KeyMismatch(BenchError):
    def __init__(self) -> None:
        super().__init__("device and server hold different keys; this is a fault in SKA")


class User(NamedTuple):
    invite: Path
    home: Path


class Target(ABC):
    entrants: list[dict[str, Any]]
    """The parameters of the cells that take turns on this server."""
    path: NetworkPath | None = None
    _info: dict[str, Any]
    _schemes: dict[str, Scheme]

    def __init__(self, scratch: Path) -> None:
        self._folders = (scratch / f"user{number}" for number in itertools.count())

    def describe(self, cell: Cell) -> dict[str, Any]:
        """What `cell` should record about the server and its scheme."""
        scheme = self._schemes[setup.name_on_server(cell.params)]
        return self._info | {
            "share_kems": " ".join(scheme.shares),
            "wrapped_shares_bytes": sum(map(shares.wrapped_bytes, scheme.shares)),
            "device_kems": " ".join(scheme.kems),
            "device_signatures": " ".join(scheme.signatures),
        }

    @contextmanager
    def users(self, scheme: str, count: int) -> Iterator[list[User]]:
        """Yield users who each have an unspent invite and no home yet."""
        folders = list(itertools.islice(self._folders, count))
        for folder in folders:
            folder.mkdir()
        files = self._invites(scheme, folders)
        yield [User(file, folder / "home") for file, folder in zip(files, folders, strict=True)]
        for folder in folders:
            shutil.rmtree(folder)

    def shape(self, conditions: Conditions) -> dict[str, Any]:
        return self.path.shape(conditions) if self.path else {}

    def client_side(self) -> AbstractContextManager[None]:
        return self.path.client.entered() if self.path else nullcontext()

    def verify(self, user: User, observer: Observer = NOBODY) -> None:
        """Take a session key, and raise `KeyMismatch` unless the server agrees."""
        with Device.open(user.home, observer=observer) as device:
            try:
                self._verify(device)
            except KeyUnavailable, AuthenticationFailed:
                raise KeyMismatch from None

    @contextmanager
    def accounting(self) -> Iterator[dict[str, float]]:
        """Yield a dictionary that afterwards holds what the server and path spent meanwhile."""
        spent: dict[str, float] = {}
        before = self._counters()
        yield spent
        spent.update({name: value - before[name] for name, value in self._counters().items()})

    def server_stages(self) -> list[tuple[str, float]]:
        """The stages that the server finished since the last call."""
        return []

    def _counters(self) -> dict[str, float]:
        return {}

    @abstractmethod
    def _invites(self, scheme: str, folders: list[Path]) -> list[Path]: ...

    @abstractmethod
    def _verify(self, device: Device) -> None: ...


class Throwaway(Target):
    """`call` reaches a `host.Host` that has been started."""

    def __init__(
        self,
        scratch: Path,
        args: argparse.Namespace,
        chosen: setup.Setup,
        call: Callable[..., Any],
        info: dict[str, Any],
        path: NetworkPath | None,
    ) -> None:
        super().__init__(scratch)
        self.entrants = [entrant | chosen._asdict() for entrant in setup.entrants(args)]
        self.path, self._call, self._info, self._schemes = path, call, info, setup.schemes(args)

    def server_stages(self) -> list[tuple[str, float]]:
        return [(name, ms) for name, ms in self._call("stages")]

    def _counters(self) -> dict[str, float]:
        counters = {"server_cpu_ms": self._call("cpu_ms")}
        if self.path:
            counters["ip_sent_bytes"], counters["ip_received_bytes"] = self.path.wire_bytes()
        return counters

    def _invites(self, scheme: str, folders: list[Path]) -> list[Path]:
        texts = self._call("invites", scheme=scheme, names=[folder.name for folder in folders])
        files = [folder / "invite" for folder in folders]
        for file, text in zip(files, texts, strict=True):
            file.touch(0o600)
            file.write_text(text)
        return files

    def _verify(self, device: Device) -> None:
        key = device.session()
        if self._call("digest", device=device.name, key_id=key.id) != host.digest(key.reveal()):
            raise KeyMismatch


class Invited(Target):
    """A server that is known only by a folder of its invites."""

    def __init__(self, scratch: Path, args: argparse.Namespace) -> None:
        super().__init__(scratch)
        self._folder, self._schemes = args.invites, {}
        self._unspent: dict[str, list[Path]] = {}
        if not args.invites.is_dir():
            raise UsageError(f"{args.invites} is not a folder; --invites takes a folder of invites")
        servers = set()
        for file in sorted(args.invites.iterdir()):
            if file.is_file() and not file.name.startswith("."):
                try:
                    invite = invites.read(file)
                except InputError as error:
                    raise UsageError(str(error)) from None
                scheme, cost = invite.terms.scheme, invite.terms.cost
                self._schemes[scheme.name] = scheme
                self._unspent.setdefault(scheme.name, []).append(file)
                servers.add((invite.terms.deployment, cost))
                self._info = {"server": invite.urls[0], "argon2_cost": "/".join(map(str, cost))}
        if len(servers) > 1:
            raise UsageError(f"{args.invites} mixes servers or Argon2id costs; keep them apart")
        names = args.scheme
        if args.scheme is options.DEFAULT_SCHEMES:
            names = sorted(self._unspent, key=options.scheme_order) or ["hybrid"]
        self.entrants = [{"scheme": name} for name in names]

    def require(self, scheme: str, needed: int) -> None:
        if (found := len(self._unspent.get(scheme, []))) < needed:
            raise UsageError(
                f"{self._folder} has {found} {scheme} invites, and this run needs {needed} with "
                f"its warm-ups. Make more with `ska invite --scheme {scheme}`, or lower --runs or "
                "--replicates."
            )

    def _invites(self, scheme: str, folders: list[Path]) -> list[Path]:
        self.require(scheme, len(folders))
        # Set aside, so that a second run starts with the invites that are left.
        (self._folder / USED).mkdir(exist_ok=True)
        taken = [self._unspent[scheme].pop() for _ in folders]
        return [file.rename(self._folder / USED / file.name) for file in taken]

    def _verify(self, device: Device) -> None:
        device.session()
        # The server's copy is out of reach, but only the same keys can seal the reply to a call.
        device.rekey()


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_server(parser)
    options.add_hosts(parser)
    parser.add_argument(
        "--invites",
        type=Path,
        metavar="DIR",
        help=f"measure the server that made these invites; each is spent, and moved to DIR/{USED}",
    )


def check(args: argparse.Namespace, enrolments: int, *, emulate: bool = False) -> None:
    """Refuse options that name no server that is good for `enrolments` of each scheme."""
    if args.invites and args.ticket:
        raise UsageError("--invites and --ticket each name a server. Leave out one.")
    if emulate and (args.invites or args.ticket):
        raise UsageError(
            "an emulated path cannot reach another host, as this one's interfaces are never "
            "touched. Leave out the network options, to measure the real network."
        )
    if not args.invites:
        setup.check(args)
    elif args.kms or args.profile != "default" or args.shares or args.argon2 or args.vault:
        raise UsageError(
            "the server of --invites has its own profile, shares, Argon2id cost and vault; leave "
            "those options out"
        )
    else:
        server = Invited(Path(), args)
        for entrant in server.entrants:
            server.require(entrant["scheme"], 1 if args.resuming else enrolments)


@contextmanager
def opened(
    args: argparse.Namespace,
    chosen: setup.Setup,
    *,
    emulate: bool = False,
    plain: bool = False,
    observe: bool = False,
    workers: int | None = None,
    front: Callable[[Address], Address] = lambda listen: listen,
) -> Iterator[Target]:
    """Yield the server that `args` name. `front` may put something between devices and it."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ska-bench-")))
        if getattr(args, "invites", None):
            yield Invited(scratch, args)
            return
        path, info = stack.enter_context(NetworkPath()) if emulate else None, {}
        call: Callable[..., Any]
        if getattr(args, "ticket", None):
            far = stack.enter_context(remote.connect(args.ticket))
            call, address = far.call, Address(far.host, far.port + 1)
            info = {f"server_{name}": far.machine[name] for name in ("cpu", "cores", "commit")}
            info["server_host"], workers = far.host, far.machine["cores"]
        else:
            listen = Address(path.server_address if path else "127.0.0.1", free_port())
            calls, address = host.Host(stack, listen, args.kms, path).calls, front(listen)

            def call(name: str, **arguments: Any) -> Any:
                return calls[name](**arguments)

        info |= call(
            "start",
            url=f"{'http' if plain else 'https'}://{address}",
            **chosen._asdict(),
            schemes=setup.definitions(args),
            workers=workers,
            observe=observe,
        )
        yield Throwaway(scratch, args, chosen, call, info, path)


def local(
    scheme: str, profile: str, kms: Path | None, *, plain: bool = False, emulate: bool = False
) -> AbstractContextManager[Target]:
    """A throwaway server for one built-in scheme. A `plain` one is reached with no TLS."""
    args = argparse.Namespace(scheme=[scheme], shares=None, own_schemes={}, kms=kms)
    chosen = setup.Setup(profile, None, "cosmian" if kms else "embedded")
    return opened(args, chosen, plain=plain, emulate=emulate)


def serve(args: argparse.Namespace) -> None:
    @contextmanager
    def open_calls(listen: str) -> Iterator[remote.Calls]:
        with ExitStack() as stack:
            yield host.Host(stack, Address(listen, args.serve.port + 1), args.kms).calls

    remote.serve(args, open_calls)
