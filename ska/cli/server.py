"""The commands that make and run a key server."""

import argparse
import shlex

from ska.cli import options, output
from ska.common.addresses import read_address
from ska.server import Server, config


def init_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        action="append",
        required=True,
        metavar="https://HOST:PORT",
        help="where devices reach the server; repeat it for each node; http:// means no TLS",
    )
    parser.add_argument("--listen", metavar="HOST:PORT", help="where to listen, if not at the URL")
    parser.add_argument(
        "--proxy-ca",
        metavar="FILE",
        type=options.path,
        help="a proxy ends TLS at the URL: the file of its CA, or system for the usual ones",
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
        "--kms",
        metavar="FILE",
        type=options.path,
        help="protect the keys as this file says: by a key file, Transit, PKCS#11 or Cosmian KMS",
    )
    parser.add_argument("--database", metavar="URL", help="keep records in this PostgreSQL")
    parser.add_argument(
        "--authority",
        metavar="FILE",
        type=options.path,
        help="write the authority's key here (default: $SKA_AUTHORITY, or in your data directory)",
    )
    options.add_dir_and_json(parser)


def init(args: argparse.Namespace) -> None:
    from ska.server.vault import kms_config

    with Server.init(
        options.server_dir(args),
        args.url,
        listen=args.listen,
        proxy_ca=args.proxy_ca,
        profile=args.profile,
        allow_classic=args.allow_classic,
        kms=args.kms,
        database=args.database,
        authority=args.authority,
    ) as server:
        made = {
            "dir": str(server.path),
            "urls": server.config.urls,
            "vault": kms_config.kind(server.config.kms),
            "store": "postgresql" if args.database else "sqlite",
            "authority": str(server.authority.path),
        }
    output.show(made, args.json)
    output.advise(
        args.json,
        f"Start it with: ska serve --dir {shlex.quote(str(server.path))}",
        "The authority's key says who is who. Back it up, and move it to another machine.",
    )


def serve_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It logs JSON lines to standard error, and stops on SIGINT or SIGTERM."
    options.add_dir(parser)
    parser.add_argument(
        "--workers", metavar="N", type=options.count(256), help="worker processes (default: 2)"
    )
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="listen here, and not where ska.toml says"
    )
    parser.add_argument(
        "--metrics",
        metavar="HOST:PORT",
        help="serve /health and /metrics here, without TLS, and not where ska.toml says",
    )


def serve(args: argparse.Namespace) -> None:
    from ska.server.http import supervisor

    listen = read_address(args.listen) if args.listen else None
    metrics = read_address(args.metrics) if args.metrics else None
    supervisor.serve(options.server_dir(args), workers=args.workers, listen=listen, metrics=metrics)
