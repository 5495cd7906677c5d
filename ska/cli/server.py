"""The commands that run on the key server."""

import argparse
import os
import shlex
import sys

from ska.cli import options, output
from ska.common import files
from ska.common.addresses import read_address
from ska.protocol import names
from ska.server import Server, config
from ska.server.service.door import HALTED


def init_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        action="append",
        required=True,
        metavar="https://HOST:PORT",
        help="where devices reach the server; repeat it for each node",
    )
    parser.add_argument(
        "--profile",
        choices=config.PROFILES,
        default="default",
        help="paper has the published Argon2id cost and RSA certificates",
    )
    parser.add_argument(
        "--allow-classic", action="store_true", help="accept schemes that are not quantum-safe"
    )
    parser.add_argument(
        "--kms", metavar="FILE", type=options.path, help="keep keys in the Cosmian KMS of this file"
    )
    parser.add_argument("--database", metavar="URL", help="keep records in this PostgreSQL")
    options.add_dir_and_json(parser)


def init(args: argparse.Namespace) -> None:
    with Server.init(
        options.server_dir(args),
        args.url,
        profile=args.profile,
        allow_classic=args.allow_classic,
        kms=args.kms,
        database=args.database,
    ) as server:
        made = {
            "dir": str(server.path),
            "urls": server.config.urls,
            "vault": "cosmian" if args.kms else "embedded",
            "store": "postgresql" if args.database else "sqlite",
        }
    output.show(made, args.json)
    if not args.json:
        print(f"\nStart it with: ska serve --dir {shlex.quote(str(server.path))}")


def serve_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It logs JSON lines to standard error, and stops on SIGINT or SIGTERM."
    options.add_dir(parser)
    parser.add_argument(
        "--workers", metavar="N", type=options.count(256), help="worker processes (default: 2)"
    )
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="listen here, and not where ska.toml says"
    )


def serve(args: argparse.Namespace) -> None:
    from ska.server.http import supervisor

    listen = read_address(args.listen) if args.listen else None
    supervisor.serve(options.server_dir(args), workers=args.workers, listen=listen)


def invite_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "An invite is a secret until it is used: hand it over as you would an SSH key."
    parser.add_argument(
        "names", metavar="NAME", nargs="+", help="1 to 63 of a-z, 0-9, '.', '_' and '-'"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        required=True,
        type=options.path_or_stream,
        help="the file to write; a folder, for a NAME.invite each; or - for standard output",
    )
    parser.add_argument("--scheme", metavar="S", help="see `ska schemes` (default: hybrid)")
    parser.add_argument(
        "--group",
        metavar="G",
        action="append",
        default=[],
        help="devices link only within a group; repeat it for several (default: default)",
    )
    options.add_dir_and_json(parser)


def invite(args: argparse.Namespace) -> None:
    if args.output == options.STREAM and (len(args.names) > 1 or args.json):
        args.usage_error("-o - prints one invite and nothing else; give one name, and no --json")
    with Server.open(options.server_dir(args)) as server:
        if args.output == options.STREAM:
            server.invite(args.names[0], sys.stdout.buffer, scheme=args.scheme, groups=args.group)
            return
        wanted = _invite_files(args.names, args.output)
        made = server.invite_many(wanted, scheme=args.scheme, groups=args.group)
    if len(made) == 1:
        output.show(made[0]._asdict(), args.json)
    else:
        output.show_all([each._asdict() for each in made], args.json)


def _invite_files(typed: list[str], target: str) -> dict[str, str]:
    if len(typed) == 1 and not (target.endswith(os.sep) or os.path.isdir(target)):
        return {typed[0]: target}
    wanted = {name: os.path.join(target, f"{names.normalise(name)}.invite") for name in typed}
    files.make_directory(target)
    return wanted


devices_options = options.add_dir_and_json


def devices(args: argparse.Namespace) -> None:
    with Server.open(options.server_dir(args)) as server:
        if server.is_halted():
            print("ska:", HALTED, file=sys.stderr)
        hidden = () if args.json else ("fingerprint", "invited_at")
        rows = (
            {key: value for key, value in device._asdict().items() if key not in hidden}
            for device in server.each_device()
        )
        output.show_all(rows, args.json, "No devices yet. `ska invite NAME -o FILE` adds one.")


def revoke_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The server refuses it at once, and its peers as soon as they hear of it."
    parser.add_argument("name", metavar="NAME")
    options.add_dir_and_json(parser)


def revoke(args: argparse.Namespace) -> None:
    with Server.open(options.server_dir(args)) as server:
        server.revoke(args.name)
    output.show({"name": names.normalise(args.name), "status": "revoked"}, args.json)


def audit_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--last",
        metavar="N",
        type=options.count(10**12),
        help="only the latest N events",
    )
    parser.add_argument("--device", metavar="NAME", help="only the events of this device")
    options.add_dir_and_json(parser)


def audit(args: argparse.Namespace) -> None:
    with Server.open(options.server_dir(args)) as server:
        rows = (event._asdict() for event in server.each_event(args.last, args.device))
        output.show_all(rows, args.json, "No events.")
