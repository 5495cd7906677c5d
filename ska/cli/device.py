"""The commands that run on a device."""

import argparse
import os
import sys

from ska.cli import options, output
from ska.device import Device
from ska.errors import InputError, Refused, StorageError, Unavailable


def _common(parser: argparse.ArgumentParser) -> None:
    options.add_home(parser)
    options.add_json(parser)


status_options = rekey_options = _common


def sync_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="where the server is now, if it has moved")
    parser.add_argument(
        "--proxy-ca",
        metavar="FILE",
        type=options.path,
        help="with --url: the CA of a proxy there, if it is not one of the system's",
    )
    _common(parser)


def enroll_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It erases the keys in a used invite. It is always safe to run it again."
    parser.add_argument(
        "invite",
        metavar="FILE",
        type=options.path_or_stream,
        help="the file that `ska invite` wrote, or - for standard input",
    )
    parser.add_argument("--name", help="with a token: this device's name (default: after the host)")
    parser.add_argument(
        "--wait", action="store_true", help="wait up to two minutes for a server that is starting"
    )
    sync_options(parser)


def enroll(args: argparse.Namespace) -> None:
    if args.invite == options.STREAM and sys.stdin is None:
        raise InputError("standard input is closed; pipe the invite in, or give its file")
    from ska.device import invites

    is_stream = args.invite == options.STREAM
    source = sys.stdin.buffer if is_stream else args.invite
    bare = None if is_stream else invites.read_bare(args.invite)
    with Device.enroll(
        source,
        options.home(args),
        name=args.name,
        wait=120 * args.wait,
        url=args.url,
        proxy_ca=args.proxy_ca,
    ) as device:
        _show_keys(device, args.json, {"changed": device.is_new} if args.json else {})
        if not device.is_new:
            output.advise(args.json, "It was enrolled already. Nothing changed.")
    if bare:
        try:
            invites.erase_keys(args.invite, bare)
        except StorageError:
            # The device is enrolled, so a file that is mounted read-only must fail no script.
            print(f"ska: cannot erase the used keys in {args.invite}; delete it", file=sys.stderr)
    elif not is_stream:
        output.advise(args.json, f"Delete {args.invite}, as the invite in it still holds keys.")


def rekey(args: argparse.Namespace) -> None:
    with Device.open(options.home(args)) as device:
        device.rekey()
        _show_keys(device, args.json, {})


def sync(args: argparse.Namespace) -> None:
    with Device.open(options.home(args)) as device:
        problems = device.sync(url=args.url, proxy_ca=args.proxy_ca).problems
        for peer in device.in_use():
            try:
                device.renew(peer)
            except (Refused, Unavailable) as error:
                problems.append(str(error))
        state = device.status()._asdict()
    shown = "name", "standing", "synced_at", "clock_offset", "links_run_out_at", "peers"
    output.show(
        {key: state[key] for key in shown} | {"problems": list(dict.fromkeys(problems))}, args.json
    )


def _show_keys(device: Device, as_json: bool, more: dict[str, bool]) -> None:
    state = device.status()._asdict()
    shown = {key: state[key] for key in ("name", "scheme", "fingerprint", "keyed_at")}
    output.show(shown | {"home": device.home} | more, as_json)


def status(args: argparse.Namespace) -> None:
    with Device.open(options.home(args)) as device:
        own = device.status()
    record, problems = own._asdict() | {"home": device.home}, own.problems
    tunnels = {}
    if os.path.isdir(os.path.join(device.home, "agent")):
        from ska.agent.folder import Folder
        from ska.agent.outputs import report

        tunnels = report.describe(device.home)
        problems.extend(Folder(device.home).problems())
    output.show(record | (tunnels if args.json else {}), args.json)
    for table in () if args.json else tunnels.values():
        print()
        output.show_all(table, as_json=False)
    if problems:
        raise StorageError(problems[0])


def peers_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--repin",
        nargs=2,
        metavar=("NAME", "FINGERPRINT"),
        help="trust the keys of NAME that have this fingerprint, from `ska status` on that device",
    )
    _common(parser)


def peers(args: argparse.Namespace) -> None:
    with Device.open(options.home(args)) as device:
        if args.repin:
            device.repin(*args.repin)
        rows = [peer._asdict() for peer in device.peers()]
    output.show_all(rows, args.json, "No peers yet. `ska session --peer NAME` links to one.")
