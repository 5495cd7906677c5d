"""`ska agent` and `ska consumer`."""

import argparse
import os

from ska.agent.folder import Folder
from ska.cli import options, output
from ska.device import Device
from ska.errors import ConfigError, SkaError, StorageError


def agent_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "WireGuard, strongSwan and files are set up in the settings file. The agent logs JSON "
        "lines to standard error, and stops on SIGINT or SIGTERM."
    )
    options.add_home(parser)
    parser.add_argument(
        "--config",
        metavar="FILE",
        type=options.path,
        help="the settings (default: H/agent/agent.toml, if it exists)",
    )
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="serve consumers here (default: 127.0.0.1:8014)"
    )
    parser.add_argument(
        "--metrics", metavar="HOST:PORT", help="also serve /health and /metrics here, without TLS"
    )
    parser.add_argument(
        "--rekey-every", metavar="TIME", help="such as 12h or 7d, or never (default: 1d)"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--reload",
        action="store_true",
        help="have the running agent read its settings again, and exit",
    )
    action.add_argument(
        "--close",
        action="store_true",
        help="replace the keys that a killed agent left in with random ones, and exit",
    )


def agent(args: argparse.Namespace) -> None:
    if args.reload:
        _reload(args)
        return
    import logging.config

    import uvloop

    from ska.agent import config, links, service
    from ska.common import logs
    from ska.common.addresses import read_address

    given: dict[str, object] = {}
    try:
        for name in ("listen", "metrics"):
            if (address := getattr(args, name)) is not None:
                given[name] = read_address(address)
        if args.rekey_every is not None:
            given["rekey_every"] = config.read_schedule(args.rekey_every, "--rekey-every")
    except ConfigError as error:
        args.usage_error(str(error))
    logging.config.dictConfig(logs.CONFIG)
    folder = Folder(options.home(args))
    if not folder.exists():
        Device.open(folder.home).close()  # It says so if this is no home.
    with folder.claim():
        # First, as no mistake in the settings and no damage to the home must keep an old key in.
        _close_what_is_left(args, folder)
        if args.close:
            return
        # Never closed: a thread may be waiting on its connection, and a call survives any exit.
        device = Device.open(folder.home, timeout=links.WAIT_SECONDS)

        def read() -> config.Config:
            return config.find(args.config, folder, device.name)._replace(**given)  # type: ignore[arg-type]

        uvloop.run(service.serve(device, read))


def _reload(args: argparse.Namespace) -> None:
    from ska.agent import control

    if any(each is not None for each in (args.config, args.listen, args.metrics, args.rekey_every)):
        args.usage_error("the agent keeps the options that it started with; give --reload alone")
    control.reload(Folder(options.home(args)))


def _close_what_is_left(args: argparse.Namespace, folder: Folder) -> None:
    import logging

    from ska.agent import config
    from ska.agent.outputs import closing
    from ska.common.logs import log

    left, problems = closing.left_open(folder)
    for problem in problems:
        log("a record of the tunnels cannot be used", logging.WARNING, reason=problem)
    outputs = left.outputs if left and not left.stopped else ()
    # An agent that goes on to start closes the outputs of its settings itself.
    if left is None and args.close:
        outputs = config.find(args.config, folder, "").outputs
        if problems and not outputs and args.config is None:
            raise StorageError(
                f"the record of the tunnels in {folder.path} is damaged, and no settings there "
                "list any; give the agent's settings with --config"
            )
    if outputs or (problems and (left or args.close)):
        try:
            closing.close(folder, list(map(closing.output_for, outputs)), left.rows if left else ())
        except SkaError as error:
            if args.close:
                raise
            # One output's fault must not keep the others down.
            log("cannot close an output", logging.ERROR, reason=str(error))
        else:
            log("closed the outputs that an agent may have left open", outputs=len(outputs))


def consumer_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without NAME, it lists the consumers. The agent needs no restart."
    parser.add_argument("name", metavar="NAME", nargs="?", help="a label, such as router")
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        type=options.path,
        help="write ca.pem, cert.pem and key.pem here, or psk.identity and psk.hex",
    )
    action.add_argument("--revoke", action="store_true", help="refuse this consumer from now on")
    parser.add_argument(
        "--psk", action="store_true", help="give it a TLS-PSK in place of a certificate"
    )
    parser.add_argument(
        "--peer",
        metavar="NAME",
        action="append",
        default=[],
        help="let it have keys only with this device; repeat for more (default: any)",
    )
    options.add_home(parser)
    options.add_json(parser)


def consumer(args: argparse.Namespace) -> None:
    from ska.agent.consumers.credentials import Consumers

    if (args.name is None) != (args.output is None and not args.revoke):
        args.usage_error("give NAME with -o DIR or --revoke, or nothing to list the consumers")
    if (args.psk or args.peer) and args.output is None:
        args.usage_error("--psk and --peer are for a new consumer; give NAME and -o DIR")
    folder, own_name = Folder(options.home(args)), ""
    # A revocation needs nothing of the device, whose files may be damaged or locked.
    if args.output is not None or not folder.exists():
        with Device.open(folder.home) as device:
            own_name = device.name
    consumers = Consumers(folder, own_name)
    if args.name is None:
        rows = [each._asdict() for each in consumers.listing()]
        output.show_all(rows, args.json, "No consumers yet. `ska consumer NAME -o DIR` adds one.")
    elif args.revoke:
        output.show({"name": consumers.revoke(args.name), "status": "revoked"}, args.json)
    else:
        directory = os.path.abspath(args.output)
        made = consumers.add(args.name, directory, psk=args.psk, peers=args.peer)._asdict()
        del made["problem"]
        output.show(made | {"sae_id": own_name, "dir": directory}, args.json)
