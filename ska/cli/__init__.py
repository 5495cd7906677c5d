"""The `ska` command. Start-up is most of its time, so each command's module loads on demand."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import ska
from ska.errors import SkaError

# Each module has `NAME_options(parser)` and `NAME(args)`.
COMMANDS = {
    "demo": ("demo", "run the whole story on a throwaway server"),
    "init": ("server", "make a new key server"),
    "serve": ("server", "run the key server"),
    "invite": ("fleet", "write an invite for a new device, or for many"),
    "token": ("fleet", "write a reusable invite, or list or revoke such tokens"),
    "group": ("fleet", "change which devices may link"),
    "tunnels": ("fleet", "list what the agents report, the unhealthy first"),
    "authority": ("authority", "show, protect, replace or adopt the key that says who is who"),
    "devices": ("fleet", "list the server's devices and invites"),
    "revoke": ("fleet", "refuse a device, or its invite, from now on"),
    "audit": ("fleet", "show the server's audit log"),
    "schemes": ("schemes", "list the schemes and KEMs that are available, with sizes"),
    "rotate": ("maintenance", "replace the server's wrap keys and storage key"),
    "vault": ("maintenance", "check the server's vault, or move its keys to another"),
    "backup": ("maintenance", "write a backup of the server's store"),
    "restore": ("maintenance", "bring the server's store back from a backup"),
    "confirm": (
        "fleet",
        "admit suspended devices and those that ask to rejoin, and end a halt",
    ),
    "enroll": ("device", "enrol this device with an invite or a token"),
    "session": ("session", "issue a session key, or collect one by its id"),
    "sync": ("device", "reconcile with the key server now, or ask to rejoin"),
    "status": ("device", "show this device's state"),
    "peers": ("device", "list this device's peers, or change a pin"),
    "rekey": ("device", "replace this device's keys, and renew its links"),
    "agent": ("agent", "deliver keys by ETSI 014 and SKIP, and to WireGuard"),
    "consumer": ("agent", "write, list or revoke the certificates of the agent's consumers"),
}


class _Parser(argparse.ArgumentParser):
    """Keeps its options in a group, which prints the same.

    Outside one, argparse tries out the help of each, and imports so much to do it that
    `ska session` takes a third longer.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(add_help=False, **settings)
        self._options = self.add_argument_group("options")
        self.add_argument("-h", "--help", action="help", help="show this help message and exit")

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        if names[0].startswith("-"):
            return self._options.add_argument(*names, **settings)
        return super().add_argument(*names, **settings)

    def add_mutually_exclusive_group(self, **settings: Any) -> Any:
        return self._options.add_mutually_exclusive_group(**settings)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    if not argv or argv[0] not in COMMANDS:
        top = argparse.ArgumentParser(
            prog="ska",
            description="Quantum-safe symmetric key agreement. Start with `ska demo`.",
            epilog="Exit status: 0 success, 1 refusal or failure, 2 usage.",
        )
        top.add_argument("--version", action="version", version=f"ska {ska.__version__}")
        listing = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
        for name, (_, summary) in COMMANDS.items():
            listing.add_parser(name, help=summary)
        top.parse_args(argv)
        top.error("the command comes first")
    name = argv[0]
    module_name, summary = COMMANDS[name]
    module = importlib.import_module(f"ska.cli.{module_name}")
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = _Parser(prog=f"ska {name}", description=description)
    getattr(module, f"{name}_options")(parser)
    parser.set_defaults(run=getattr(module, name), usage_error=parser.error)
    return parser.parse_args(argv[1:])


def main() -> NoReturn:
    sys.exit(_run(_parse(sys.argv[1:])))


def _run(args: argparse.Namespace) -> int:
    try:
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (SkaError, OSError) as error:
        print("ska:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
