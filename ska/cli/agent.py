"""`ska agent` and `ska consumer`."""

import argparse
import os

from ska.agent.folder import Folder
from ska.cli import options, output
from ska.device import Device
from ska.errors import ConfigError


def agent_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "WireGuard peers are listed in the settings file. The agent logs JSON lines to standard "
        "error, and stops on SIGINT or SIGTERM."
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
        "--rekey-every", metavar="TIME", help="such as 12h or 7d, or never (default: 30d)"
    )
    parser.add_argument(
        "--close",
        action="store_true",
        help="replace the WireGuard keys that a killed agent left in with random ones, and exit",
    )


def agent(args: argparse.Namespace) -> None:
    import logging.config
    from pathlib import Path

    import uvloop

    from ska.agent import config, service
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
    # Never closed: a thread may be waiting on its connection, and a call survives any exit.
    device = Device.open(options.home(args), timeout=service.KEY_SERVER_SECONDS)
    folder = Folder(device.home)
    with folder.claim():
        # First, as a mistake in the settings must not keep an old key in.
        if closed := service.close_tunnels(folder):
            logs.log("closed the tunnels of an agent that was killed", tunnels=closed)
        if args.close:
            return
        path = Path(folder.path, config.FILE) if args.config is None else Path(args.config)
        wanted = args.config is not None or os.path.lexists(path)
        settings = config.load(path if wanted else None, device.name)._replace(**given)  # type: ignore[arg-type]
        uvloop.run(service.Agent(device, settings).run())


def consumer_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without NAME, it lists the consumers. The agent needs no restart."
    parser.add_argument("name", metavar="NAME", nargs="?", help="a label, such as router")
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        type=options.path,
        help="write ca.pem, cert.pem and key.pem here",
    )
    action.add_argument("--revoke", action="store_true", help="refuse this consumer from now on")
    options.add_home(parser)
    options.add_json(parser)


def consumer(args: argparse.Namespace) -> None:
    from ska.agent.consumers.certificates import Consumers

    if (args.name is None) != (args.output is None and not args.revoke):
        args.usage_error("give NAME with -o DIR or --revoke, or nothing to list the consumers")
    with Device.open(options.home(args)) as device:
        consumers = Consumers(Folder(device.home), device.name)
    if args.name is None:
        rows = [each._asdict() for each in consumers.listing()]
        output.show_all(rows, args.json, "No consumers yet. `ska consumer NAME -o DIR` adds one.")
    elif args.revoke:
        output.show({"name": consumers.revoke(args.name).name, "status": "revoked"}, args.json)
    else:
        directory = os.path.abspath(args.output)
        made = consumers.add(args.name, directory)._asdict()
        output.show(made | {"sae_id": device.name, "dir": directory}, args.json)
