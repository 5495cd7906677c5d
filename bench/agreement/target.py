"""The server under measurement: a throwaway one, or another machine's."""

import argparse
import itertools
import os
import shutil
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench import machine, options
from bench.errors import BenchError, UsageError
from bench.net import Conditions, Namespace, NetworkPath
from ska.common.addresses import free_port
from ska.device import Device, invites
from ska.errors import AuthenticationFailed, InputError, KeyUnavailable
from ska.protocol.observer import NOBODY, Observer
from ska.server import Server
from ska.server.throwaway import ServerProcess

USED = "used"
_SERVE = (sys.executable, "-Pm", "bench.agreement.serve")


class KeyMismatch(BenchError):
    def __init__(self) -> None:
        super().__init__("device and server hold different keys; this is a fault in SKA")


class User(NamedTuple):
    invite: Path
    home: Path


class Target(ABC):
    schemes: list[str]
    info: dict[str, Any]
    """What every cell should record about the server."""
    path: NetworkPath | None = None

    def __init__(self, scratch: Path) -> None:
        self._folders = (scratch / f"user{number}" for number in itertools.count())

    @contextmanager
    def users(self, scheme: str, count: int) -> Iterator[list[User]]:
        """Yield users who each have an unspent invite and no home yet."""
        folders = list(itertools.islice(self._folders, count))
        for folder in folders:
            folder.mkdir()
        invites = self._invites(scheme, folders)
        yield [User(file, folder / "home") for file, folder in zip(invites, folders, strict=True)]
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
            except (KeyUnavailable, AuthenticationFailed):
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
    def __init__(
        self,
        scratch: Path,
        stack: ExitStack,
        args: argparse.Namespace,
        path: NetworkPath | None,
        observe: bool,
        workers: int | None,
    ) -> None:
        super().__init__(scratch)
        self.schemes, self.path = args.scheme, path
        url = f"https://{path.server_address if path else '127.0.0.1'}:{free_port()}"
        self._server = stack.enter_context(
            Server.init(
                scratch / "server", url, profile=args.profile, allow_classic=True, kms=args.kms
            )
        )
        workers = workers or self._server.config.workers
        vault = "cosmian" if args.kms else "embedded"
        self.info = {"profile": args.profile, "vault": vault, "workers": workers}

        stage_log = scratch / "stages"
        self._stage_log = stack.enter_context(stage_log.open("w+"))
        flags = ["--parent", str(os.getpid()), "--workers", str(workers)]
        if observe:
            flags += ["--stage-log", str(stage_log)]
        if path and args.kms:
            flags += ["--outside", stack.enter_context(Namespace(Namespace.CURRENT)).path]
        process = ServerProcess(self._server.path, url, *flags, command=_SERVE)
        # Its state is thrown away, so nothing is gained by waiting for a graceful stop.
        stack.callback(process.kill)
        with path.server.entered() if path else nullcontext():
            process.start()
        self._process = psutil.Process(process.pid)
        self._settle()

    def server_stages(self) -> list[tuple[str, float]]:
        return [(name, float(ms)) for name, ms in map(str.split, self._stage_log.readlines())]

    def _settle(self) -> None:
        """One worker answers; wait until the others have finished starting too."""
        for _ in range(100):
            with self.accounting() as spent:
                time.sleep(0.1)
            if spent["server_cpu_ms"] < 5:
                return

    def _counters(self) -> dict[str, float]:
        counters = {"server_cpu_ms": 0.0}
        for process in self._process, *self._process.children(recursive=True):
            with suppress(OSError, psutil.NoSuchProcess):
                counters["server_cpu_ms"] += machine.cpu_seconds(process) * 1000
        if self.path:
            counters["ip_sent_bytes"], counters["ip_received_bytes"] = self.path.wire_bytes()
        return counters

    def _invites(self, scheme: str, folders: list[Path]) -> list[Path]:
        files = {folder.name: folder / "invite" for folder in folders}
        self._server.invite_many(files, scheme=scheme)
        return list(files.values())

    def _verify(self, device: Device) -> None:
        key = device.session()
        if self._server.collect(device.name, key.id).reveal() != key.reveal():
            raise KeyMismatch


class Remote(Target):
    """A server that is known only by a folder of its invites."""

    def __init__(self, scratch: Path, args: argparse.Namespace, needed: int) -> None:
        super().__init__(scratch)
        self._used = args.invites / USED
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
                self._unspent.setdefault(invite.terms.scheme.name, []).append(file)
                servers.add((invite.terms.deployment, invite.terms.cost))
                self.info = {"server": invite.urls[0], "argon2": invite.terms.cost._asdict()}
        if len(servers) > 1:
            raise UsageError(f"{args.invites} mixes servers or Argon2id costs; keep them apart")
        self.schemes = args.scheme
        if args.scheme is options.DEFAULT_SCHEMES:
            self.schemes = sorted(self._unspent, key=options.scheme_order) or ["hybrid"]
        for scheme in self.schemes:
            if (found := len(self._unspent.get(scheme, []))) < needed:
                raise UsageError(
                    f"{args.invites} has {found} {scheme} invites, and this run needs {needed} "
                    f"with its warm-up. Make more with `ska invite --scheme {scheme}`, or lower "
                    "--runs."
                )

    def _invites(self, scheme: str, folders: list[Path]) -> list[Path]:
        # Set aside, so that a second run starts with the invites that are left.
        self._used.mkdir(exist_ok=True)
        taken = [self._unspent[scheme].pop() for _ in folders]
        return [file.rename(self._used / file.name) for file in taken]

    def _verify(self, device: Device) -> None:
        device.session()
        # The server's copy is out of reach, but only the same keys can seal the reply to a call.
        device.rekey()


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_server(parser)
    parser.add_argument(
        "--invites",
        type=Path,
        metavar="DIR",
        help=f"measure the server that made these invites; each is spent, and moved to DIR/{USED}",
    )


@contextmanager
def open_target(
    args: argparse.Namespace,
    enrolments: int,
    *,
    emulate: bool = False,
    observe: bool = False,
    workers: int | None = None,
) -> Iterator[Target]:
    """Yield the server that `args` name, ready for `enrolments` of each scheme."""
    remote = getattr(args, "invites", None)
    if remote and emulate:
        raise UsageError(
            "an emulated path cannot reach the server of --invites, as the host's interfaces are "
            "never touched. Use `bench run --invites DIR` to measure the real network."
        )
    if remote and (args.kms or args.profile != "default"):
        raise UsageError("the server of --invites has its own --kms and --profile; leave them out")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ska-bench-")))
        if remote:
            yield Remote(scratch, args, enrolments)
        else:
            path = stack.enter_context(NetworkPath()) if emulate else None
            yield Throwaway(scratch, stack, args, path, observe, workers)
