"""The commands that administer a fleet, at the server's directory or with --as from anywhere."""

import argparse
import os
import sys
import time
from collections.abc import Mapping

from ska.cli import options, output
from ska.common import files
from ska.common.operator.commands import MAX_USES, STATUSES
from ska.protocol import names
from ska.protocol.admin import Role

_NAME = "1 to 63 of a-z, 0-9, '.', '_' and '-'"
_UNCHANGED = "Nothing changed."


def _add_terms(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=options.path_or_stream,
        required=what == "invite",
        help="the file to write, or - for standard output"
        + "; or a folder, for a NAME.invite each" * (what == "invite"),
    )
    parser.add_argument("--scheme", metavar="S", help="see `ska schemes` (default: hybrid)")
    parser.add_argument(
        "--group",
        metavar="G",
        action="append",
        default=[],
        help="decides whom it links with; repeat it for several (default: default)",
    )
    options.add_operator(parser, authority=True)


def invite_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "An invite is a secret until it is used: hand it over as you would an SSH key."
    parser.add_argument("names", metavar="NAME", nargs="+", help=_NAME)
    parser.add_argument(
        "--role", choices=list(map(str, Role)), help="what it may do with --as (default: device)"
    )
    parser.add_argument(
        "--prefix", metavar="P", help="limit an admin or inviter to names that start so"
    )
    parser.add_argument(
        "--replace",
        action="store_true",
        help="for a dead or rebuilt machine; the old device works until the new one enrols",
    )
    _add_terms(parser, "invite")


def invite(args: argparse.Namespace) -> None:
    is_stream = _is_stream(args, len(args.names))
    terms = {
        "scheme": args.scheme,
        "groups": args.group,
        "role": args.role,
        "prefix": args.prefix,
        "replace": args.replace,
    }
    with options.operator(args) as operator:
        if is_stream:
            operator.invite(args.names[0], sys.stdout.buffer, **terms)
            return
        made = operator.invite_many(_invite_files(args.names, args.output), **terms)
    if len(made) == 1:
        output.show(made[0]._asdict(), args.json)
    else:
        output.show_all([each._asdict() for each in made], args.json)


def _is_stream(args: argparse.Namespace, count: int) -> bool:
    if args.output == options.STREAM and (count > 1 or args.json):
        args.usage_error("-o - prints one invite and nothing else; give one name, and no --json")
    return bool(args.output == options.STREAM)


def _invite_files(typed: list[str], target: str) -> dict[str, str]:
    if len(typed) == 1 and not (target.endswith(os.sep) or os.path.isdir(target)):
        return {typed[0]: target}
    wanted = {name: os.path.join(target, f"{names.normalise(name)}.invite") for name in typed}
    files.make_directory(target)
    return wanted


def token_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Without PREFIX, it lists the tokens. A token is a secret for as long as it is open."
    )
    parser.add_argument("prefix", metavar="PREFIX", nargs="?", help="how its devices' names start")
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--uses", metavar="N", type=options.count(MAX_USES), help="how many devices it enrols"
    )
    action.add_argument("--list", action="store_true", help="list the tokens")
    action.add_argument(
        "--revoke",
        metavar="ID",
        nargs="?",
        const="",
        help="revoke one token, or all with that prefix",
    )
    parser.add_argument(
        "--expires",
        metavar="TIME",
        type=options.duration,
        default="30d",
        help="such as 12h (default: 30d)",
    )
    parser.add_argument(
        "--silence",
        metavar="TIME",
        type=options.duration,
        help="its devices expire if not heard from for this long",
    )
    _add_terms(parser, "token")


def token(args: argparse.Namespace) -> None:
    making = args.uses is not None
    if making != (args.output is not None) or (args.prefix is not None) != (
        making or args.revoke == ""
    ):
        args.usage_error(
            "give PREFIX with --uses N and -o FILE, or --revoke ID, or nothing to list"
        )
    is_stream = _is_stream(args, 1)
    with options.operator(args) as operator:
        if making:
            made = operator.token(
                args.prefix,
                sys.stdout.buffer if is_stream else args.output,
                uses=args.uses,
                expires=args.expires,
                groups=args.group,
                scheme=args.scheme,
                silence=args.silence,
            )
            if not is_stream:
                output.show(made._asdict(), args.json)
        elif args.revoke is not None:
            revoked = operator.revoke_token(args.revoke or args.prefix)
            _show_change({"tokens": revoked, "status": "revoked"}, revoked, args.json)
        else:
            rows = [each._asdict() for each in operator.tokens()]
            output.show_all(
                rows, args.json, "No tokens. `ska token PREFIX --uses N -o FILE` makes one."
            )


def devices_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prefix", metavar="P", default="", help="only names that start so")
    parser.add_argument("--status", choices=STATUSES, help="only these")
    parser.add_argument("--group", metavar="G", help="only its members")
    parser.add_argument("--limit", metavar="N", type=options.count(10**9), help="a page of N names")
    parser.add_argument("--after", metavar="NAME", help="start after the last name of a page")
    options.add_operator(parser)


def devices(args: argparse.Namespace) -> None:
    filters = {
        name: getattr(args, name) for name in ("prefix", "status", "group", "after", "limit")
    }
    hidden = () if args.json else ("fingerprint", "invited_at")
    with options.operator(args) as operator:
        if operator.is_halted():
            print(
                "ska: the key server has halted, as its store went back in time; "
                "see `ska confirm --help`",
                file=sys.stderr,
            )
        rows = (
            {key: value for key, value in device._asdict().items() if key not in hidden}
            for device in operator.each_device(**filters)
        )
        empty = (
            "No device fits."
            if any(filters.values())
            else "No devices yet. `ska invite NAME -o FILE` adds one."
        )
        output.show_all(rows, args.json, empty)


def revoke_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The server refuses it at once, and its peers as soon as they hear of it."
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--force", action="store_true", help="even if it is the last admin")
    options.add_operator(parser)


def revoke(args: argparse.Namespace) -> None:
    with options.operator(args) as operator:
        changed = operator.revoke(args.name, force=args.force)
    _show_change({"name": names.normalise(args.name), "status": "revoked"}, changed, args.json)


def confirm_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "First repeat each revocation and change of groups that the store may have lost."
    )
    parser.add_argument(
        "names", metavar="NAME", nargs="*", help="a suspended or waiting device, or NAME/CODE"
    )
    parser.add_argument("--all", action="store_true", help="all that need no confirming by name")
    options.add_operator(parser)


def confirm(args: argparse.Namespace) -> None:
    if args.all == bool(args.names):
        args.usage_error("give either names or --all")
    with options.operator(args) as operator:
        was_halted = operator.is_halted()
        confirmed = operator.confirm(args.names or None)
        left = sorted({each.name for each in operator.each_device(status="waiting")})
    output.show_all(
        [{"name": name, "status": "active"} for name in confirmed],
        args.json,
        "No device was admitted.",
    )
    if was_halted:
        output.advise(args.json, "The halt is over. Invites and tokens that were open are void.")
    if left:
        output.advise(args.json, f"Still waiting, to be confirmed by name: {' '.join(left)}")


def group_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A group links with itself unless that is denied. Changes take effect at once."
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, summary, arguments in (
        ("add", "put devices in a group", {"group": None, "names": "+"}),
        ("remove", "take devices out of a group", {"group": None, "names": "+"}),
        ("allow", "let two groups link", {"group": None, "other": None}),
        ("deny", "stop two groups linking, or one with itself", {"group": None, "other": None}),
        (
            "lifetime",
            "shorten the life of its members' links, or give `default`",
            {"group": None, "time": None},
        ),
        ("list", "list the groups, or the members of one", {"group": "?"}),
    ):
        action = actions.add_parser(name, help=summary)
        for argument, count in arguments.items():
            action.add_argument(argument, metavar=argument.upper().removesuffix("S"), nargs=count)
        options.add_operator(action)


def group(args: argparse.Namespace) -> None:
    with options.operator(args) as operator:
        if args.action == "list" and args.group:
            members = (
                each for each in operator.each_device(group=args.group) if each.status != "revoked"
            )
            rows = ({"name": each.name, "status": each.status} for each in members)
            output.show_all(rows, args.json, "It has no members.")
            return
        if args.action == "list":
            output.show_all(
                [each._asdict() for each in operator.groups()], args.json, "No groups yet."
            )
            return
        shown: dict[str, object] = {"group": names.normalise(args.group, "group")}
        if args.action in ("add", "remove"):
            changed = (operator.group_add if args.action == "add" else operator.group_remove)(
                args.group, args.names
            )
            shown["added" if args.action == "add" else "removed"] = changed
        elif args.action == "lifetime":
            try:
                seconds = None if args.time == "default" else options.duration(args.time)
            except argparse.ArgumentTypeError as error:
                args.usage_error(str(error))
            changed, shown["link_lifetime"] = operator.group_lifetime(args.group, seconds), seconds
        else:
            changed = (operator.group_allow if args.action == "allow" else operator.group_deny)(
                args.group, args.other
            )
            shown |= {
                "other": names.normalise(args.other, "group"),
                "allowed": args.action == "allow",
            }
    _show_change(shown, changed, args.json)


tunnels_options = options.add_operator


def tunnels(args: argparse.Namespace) -> None:
    with options.operator(args) as operator:
        rows = (each._asdict() for each in operator.tunnels())
        output.show_all(rows, args.json, "No agent has reported an output.")


def audit_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--last", metavar="N", type=options.count(10**12), help="only the latest N events"
    )
    parser.add_argument("--device", metavar="NAME", help="only the events of this device")
    parser.add_argument(
        "--follow",
        action="store_true",
        help="show the latest ten, and then new ones as they come; with --json, one object a line",
    )
    options.add_operator(parser)


def audit(args: argparse.Namespace) -> None:
    with options.operator(args) as operator:
        if not args.follow:
            rows = (event._asdict() for event in operator.each_event(args.last, args.device))
            output.show_all(rows, args.json, "No events.")
            return
        news, lines = operator.news(args.device), output.Lines(args.json)
        lines.show(event._asdict() for event in news.earlier(args.last or 10))
        while True:
            time.sleep(1)
            lines.show(event._asdict() for event in news.read())


def _show_change(record: Mapping[str, object], changed: list[str], as_json: bool) -> None:
    if as_json:
        output.show({**record, "changed": bool(changed)}, as_json)
        return
    output.show(record, as_json)
    if not changed:
        output.advise(as_json, _UNCHANGED)
