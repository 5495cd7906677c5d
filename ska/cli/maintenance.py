"""The commands that keep a key server going: rotate, vault, backup and restore."""

import argparse
import os
import sys
import time

from ska.cli import options, output
from ska.common import files
from ska.errors import StorageError
from ska.server import Server

_NEW_KEYS = "The vault has new keys. Back it up now, unless it is a key file, and then the store."


def rotate_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The server goes on serving. Devices and open invites go on working."
    options.add_dir_and_json(parser)


def rotate(args: argparse.Namespace) -> None:
    from ska.server import rotation

    with Server.open(options.server_dir(args)) as server:
        output.show(rotation.rotate(server)._asdict(), args.json)
    output.advise(args.json, _NEW_KEYS)


def vault_options(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    options.add_dir_and_json(actions.add_parser("check", help="use each of its current keys"))
    move = actions.add_parser(
        "move",
        help="move its keys to another vault, and erase them from this one",
        epilog="The server goes on serving. If this is cut short, run it again.",
    )
    target = move.add_mutually_exclusive_group(required=True)
    target.add_argument(
        "--kms", metavar="FILE", type=options.path, help="to the vault that this file describes"
    )
    target.add_argument("--embedded", action="store_true", help="to vault.json")
    options.add_dir_and_json(move)


def vault(args: argparse.Namespace) -> None:
    from ska.server import moving
    from ska.server.service import checks
    from ska.server.vault import kms_config, pending

    with Server.open(options.server_dir(args)) as server:
        moved = moving.move(server, args.kms)._asdict() if args.action == "move" else {}
        checks.check_vault(server.directory)
        if pending.read(server.path):
            raise StorageError("a move is unfinished; run `ska vault move` again")
        kms = server.directory.kms
    output.show({"vault": kms_config.kind(kms), "kms": kms and str(kms)} | moved, args.json)
    if moved.get("keys_moved"):
        output.advise(
            args.json,
            "Back up the new vault, and put that backup with your others.",
            "Give any other node the new ska.toml, and the kms file with the files that it names.",
        )


def backup_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A backup opens only with the vault, which you back up separately."
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        required=True,
        type=options.path_or_stream,
        help="the file to write; a folder, for a file named after the time; or - for a pipe",
    )
    options.add_dir_and_json(parser)


def backup(args: argparse.Namespace) -> None:
    from ska.server import backup

    target = args.output
    if target == options.STREAM and (args.json or sys.stdout.isatty()):
        args.usage_error("-o - prints the backup and nothing else; pipe it, and give no --json")
    with Server.open(options.server_dir(args)) as server:
        if target == options.STREAM:
            backup.write(server, sys.stdout.buffer)
            return
        if target.endswith(os.sep) or os.path.isdir(target):
            files.make_directory(target)
            target = os.path.join(target, time.strftime("ska-%Y%m%dT%H%M%SZ.backup", time.gmtime()))
        output.show(backup.write(server, target)._asdict(), args.json)


def restore_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It keeps every revocation and newer chain that the store still holds, suspends the "
        "devices that the store has lost, and voids open invites, offers and links to the server."
    )
    parser.add_argument("file", metavar="FILE", type=options.path, help="a file from `ska backup`")
    parser.add_argument(
        "--check", action="store_true", help="only check that the backup is whole and opens"
    )
    options.add_dir_and_json(parser)


def restore(args: argparse.Namespace) -> None:
    from ska.server import restore

    path, file = options.server_dir(args), args.file
    if args.check:
        output.show(restore.check(path, file)._asdict(), args.json)
        return
    restored = restore.restore(path, file)
    output.show(restored._asdict(), args.json)
    output.advise(args.json, _NEW_KEYS)
    if restored.suspended:
        output.advise(
            args.json,
            "The store cannot tell what happened to the suspended devices since the backup.",
            "`ska revoke NAME` each that was revoked since, then `ska confirm --all`.",
        )
