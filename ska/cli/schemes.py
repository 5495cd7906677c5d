"""`ska schemes`."""

import argparse
import json
import os
from pathlib import Path

from ska import liboqs
from ska.cli import options, output
from ska.errors import ConfigError
from ska.protocol import shares
from ska.protocol.crypto import kem, oqs
from ska.protocol.scheme import SCHEMES, Scheme
from ska.server import config


def schemes_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With a server directory, it adds the schemes that ska.toml defines."
    options.add_dir_and_json(parser)


def schemes(args: argparse.Namespace) -> None:
    path = Path(options.server_dir(args))
    named = args.dir or os.path.exists(path / config.FILE)
    known = config.load(path).schemes if named else SCHEMES
    names, missing, version = list(kem.BUILT_IN), None, None
    try:
        names += oqs.names()
        version = liboqs.load().oqs_version()
    except ConfigError as error:
        missing = str(error)
    rows = [_describe(scheme, names) for scheme in known.values()]
    kems = [
        {"kem": each.name, "public_key_bytes": each.public_bytes}
        | {"ciphertext_bytes": each.ciphertext_bytes}
        for each in map(kem.find, names)
    ]
    if args.json:
        found = {"liboqs": version, "liboqs_missing": missing}
        print(json.dumps({"schemes": rows, "kems": kems} | found))
        return
    output.show_all(rows, as_json=False)
    print()
    output.show_all(kems, as_json=False)
    print(f"\nFor more KEMs: {missing}" if missing else f"\nThis machine has liboqs {version}.")


def _describe(scheme: Scheme, installed: list[str]) -> dict[str, object]:
    available = set(scheme.shares + scheme.kems) <= set(installed)
    return {
        "scheme": scheme.name,
        "quantum_safe": scheme.quantum_safe,
        "available": available,
        "wrapped_bytes": sum(map(shares.wrapped_bytes, scheme.shares)) if available else None,
        "shares": scheme.shares,
        "device_kems": scheme.kems,
        "device_signatures": scheme.signatures,
    }
