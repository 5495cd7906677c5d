"""`ska authority`."""

import argparse
from pathlib import Path

from ska.cli import options, output
from ska.common.operator import authority as keys
from ska.common.operator import authority_file
from ska.errors import InputError

_NEW_PASSPHRASE = "SKA_NEW_PASSPHRASE"  # noqa: S105
_ACTIONS = {
    "show": "show its fingerprint, and where its key is",
    "protect": f"put its key under a passphrase, from the terminal or ${_NEW_PASSPHRASE}",
    "add": "make a second key, to keep in another place",
    "replace": "put a new key in its file, and retire all others",
    "adopt": "make one for a server that was upgraded, and sign the present devices",
    "sign": "give the named devices a card, and list those that still have none",
}


def authority_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A protected key takes its passphrase from the terminal or $SKA_PASSPHRASE."
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, summary in _ACTIONS.items():
        action = actions.add_parser(name, help=summary)
        options.add_operator(action, authority=True)
        if name == "protect":
            action.add_argument("--remove", action="store_true", help="take the passphrase off")
        if name == "add":
            action.add_argument("-o", "--output", metavar="FILE", type=options.path, required=True)
        if name == "sign":
            action.add_argument(
                "devices",
                nargs="*",
                metavar="NAME=FINGERPRINT",
                type=_device,
                help="a device, with the fingerprint from `ska status` there",
            )
            action.add_argument(
                "--all", action="store_true", help="sign every device, on the key server's word"
            )
    action = actions.add_parser(
        "confirm", help="on a device: let an adopted authority replace pins"
    )
    action.add_argument("fingerprint", metavar="FINGERPRINT", help="from `ska authority show`")
    options.add_home(action)
    options.add_json(action)


def _device(text: str) -> tuple[str, str]:
    name, _, fingerprint = text.partition("=")
    if not fingerprint:
        raise argparse.ArgumentTypeError("write NAME=FINGERPRINT, from `ska status` on that device")
    return name, fingerprint


def authority(args: argparse.Namespace) -> None:
    if args.action == "confirm":
        _confirm(args)
    elif args.action in ("show", "protect") and (path := _file_alone(args)):
        info = (
            keys.describe(path)
            if args.action == "show"
            else keys.protect(path, None, _passphrase(args))
        )
        output.show(info._asdict(), args.json)
    else:
        with options.operator(args) as operator:
            _act(args, operator.authority)


def _file_alone(args: argparse.Namespace) -> Path | None:
    """The key's own machine may have neither a server nor a home."""
    is_named = args.authority or authority_file.is_named_by_variable()
    return (
        authority_file.locate(args.authority, b"")
        if is_named and not (args.dir or args.admin)
        else None
    )


def _act(args: argparse.Namespace, held: keys.Authority) -> None:
    if args.action in ("adopt", "sign"):
        _sign(args, held)
        return
    if args.action == "protect":
        info = held.protect(_passphrase(args))
    elif args.action == "add":
        info = held.add(args.output)
    else:
        info = held.replace() if args.action == "replace" else held.show()
    output.show(info._asdict(), args.json)


def _sign(args: argparse.Namespace, held: keys.Authority) -> None:
    if args.action == "adopt":
        signed = held.adopt()
    else:
        signed = held.sign(dict([*(held.unsigned() if args.all else ()), *args.devices]))
    info, cards = held.show()._asdict(), {"signed": signed, "unsigned": held.unsigned()}
    if args.json:
        listed = {state: [each._asdict() for each in found] for state, found in cards.items()}
        output.show(info | listed, as_json=True)
        return
    output.show(info, as_json=False)
    print()
    rows = (each._asdict() | {"card": state} for state, found in cards.items() for each in found)
    output.show_all(rows, as_json=False, when_empty="Every device has a card.")
    if signed and (args.action == "adopt" or args.all):
        output.advise(
            False, "Those are signed on the server's word. Compare each with its `ska status`."
        )
    if cards["unsigned"]:
        output.advise(
            False,
            "To sign one, run `ska authority sign NAME=FINGERPRINT` with what `ska status` shows",
            "on that device. `ska authority sign --all` takes the server's word for them all.",
        )


def _confirm(args: argparse.Namespace) -> None:
    from ska.device import Device

    with Device.open(options.home(args)) as device:
        changed = device.confirm_authority(args.fingerprint)
        shown = {"authority": device.status().authority, "confirmed": True, "changed": changed}
    output.show(shown, args.json)


def _passphrase(args: argparse.Namespace) -> str | None:
    if args.remove:
        return None
    first, second = (
        authority_file.ask_passphrase(prompt, _NEW_PASSPHRASE)
        for prompt in ("New passphrase: ", "Again: ")
    )
    if not first or first != second:
        raise InputError("the passphrase is empty, or the two differ; try again")
    return first
