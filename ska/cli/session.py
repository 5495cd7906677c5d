"""`ska session`."""

import argparse
import os
from binascii import b2a_base64

from ska.cli import options, output
from ska.protocol.tree import SessionKey


def session_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "One end issues a key and sends its id to the other, which collects the same key with "
        "--id. The id is no secret."
    )
    where = parser.add_mutually_exclusive_group()
    options.add_home(where)
    options.add_dir(where)
    parser.add_argument("--peer", metavar="NAME", help="the other end (default: the key server)")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--id", help="collect the key that --peer issued under this id")
    what.add_argument("--bits", type=int, default=256, help="the new key's length (default: 256)")
    options.add_json(parser)


def session(args: argparse.Namespace) -> None:
    key = _take(args)
    record = {
        "key_id": key.id,
        "key": b2a_base64(key.reveal(), newline=False).decode(),
        "peer": key.peer,
        "expires_at": key.expires_at,
    }
    output.show(record, args.json)


def _take(args: argparse.Namespace) -> SessionKey:
    collecting = args.id is not None
    if collecting and args.peer is None:
        args.usage_error("--id needs --peer, the device that issued the key")
    only_dir_is_set = os.environ.get("SKA_DIR") and not (args.home or os.environ.get("SKA_HOME"))
    if args.dir or (collecting and only_dir_is_set):
        if not collecting:
            args.usage_error("the server only collects keys; give --peer and --id")
        from ska.server import Server

        with Server.open(options.server_dir(args)) as server:
            return server.collect(args.peer, args.id)
    from ska.device import Device

    with Device.open(options.home(args)) as device:
        if collecting:
            return device.collect(args.peer, args.id)
        return device.session(args.peer, bits=args.bits)
