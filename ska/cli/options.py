"""Options that several commands share."""

import argparse
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ska.common.durations import read_duration
from ska.errors import ConfigError

if TYPE_CHECKING:
    from ska.device.admin import Admin
    from ska.server import Server

STREAM = "-"
"""In place of a file: standard input or output."""


def path(text: str) -> str:
    if text == STREAM:
        raise argparse.ArgumentTypeError("this cannot be a stream; give a path, such as ./-")
    return path_or_stream(text)


def path_or_stream(text: str) -> str:
    # An unset shell variable must not quietly mean the default place.
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return os.path.expanduser(text)


def add_dir(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--dir",
        metavar="D",
        type=path,
        help="the server's directory (default: $SKA_DIR, or ska/server in your data directory)",
    )


def add_home(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--home",
        metavar="H",
        type=path,
        help="the device's home (default: $SKA_HOME, or ska/device in your data directory)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def add_dir_and_json(parser: argparse.ArgumentParser) -> None:
    add_dir(parser)
    add_json(parser)


def add_operator(parser: argparse.ArgumentParser, *, authority: bool = False) -> None:
    where = parser.add_mutually_exclusive_group()
    add_dir(where)
    where.add_argument(
        "--as",
        dest="admin",
        metavar="HOME",
        type=path,
        help="call the server as the device in this home",
    )
    if authority:
        parser.add_argument(
            "--authority",
            metavar="FILE",
            type=path,
            help="the authority's key (default: $SKA_AUTHORITY, or where `ska init` wrote it)",
        )
    add_json(parser)


def operator(args: argparse.Namespace) -> Server | Admin:
    authority = getattr(args, "authority", None)
    if args.admin:
        from ska.device.admin import Admin

        return Admin.open(args.admin, authority=authority)
    from ska.server import Server

    return Server.open(server_dir(args), authority=authority)


def duration(text: str) -> int:
    try:
        return read_duration(text, "this")
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def count(most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.strip().isdecimal() and len(text) < 20 and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"give a whole number from 1 to {most}")
        return int(text)

    return read


def server_dir(args: argparse.Namespace) -> str:
    return args.dir or _from_environment(args, "SKA_DIR") or _usual("server")


def home(args: argparse.Namespace) -> str:
    return args.home or _from_environment(args, "SKA_HOME") or _usual("device")


def _from_environment(args: argparse.Namespace, variable: str) -> str:
    if (text := os.environ.get(variable, "")) == STREAM:
        args.usage_error(f"${variable} cannot be a stream; give a path, such as ./-")
    return text


def _usual(role: str) -> str:
    import platformdirs

    return os.path.join(platformdirs.user_data_dir("ska"), role)
