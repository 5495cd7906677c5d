"""The throwaway servers that a sweep's options ask for: schemes, shares, Argon2id and vault."""

import argparse
import itertools
from pathlib import Path
from typing import Any, NamedTuple

from bench.errors import UsageError
from ska.common import settings
from ska.errors import SkaError
from ska.protocol.crypto import kem
from ska.protocol.scheme import SCHEMES, Scheme
from ska.server.config import Config


class Setup(NamedTuple):
    """One server. Its fields are parameters of every cell that it serves."""

    profile: str
    argon2: str | None
    vault: str


def chosen(args: argparse.Namespace) -> list[Setup]:
    vaults = args.vault or ["cosmian" if args.kms else "embedded"]
    pairs = itertools.product(args.argon2 or [None], vaults)
    return [Setup(args.profile, cost, vault) for cost, vault in pairs]


def name_on_server(params: dict[str, Any]) -> str:
    name, shares = str(params["scheme"]), params.get("shares")
    return f"{name}-{shares}-shares" if shares else name


def entrants(args: argparse.Namespace) -> list[dict[str, Any]]:
    """The parameters of the cells that take turns on one server."""
    pairs = itertools.product(args.shares or [None], args.scheme)
    return [{"scheme": scheme, "shares": shares} for shares, scheme in pairs]


def schemes(args: argparse.Namespace) -> dict[str, Scheme]:
    """Each entrant's scheme, by its name on the server."""
    document = {"urls": ["https://localhost"], "schemes": args.own_schemes}
    try:
        known = settings.convert(document, Config, Path()).schemes
    except SkaError as error:
        raise UsageError(str(error)) from None
    found = {}
    for entrant in entrants(args):
        if (scheme := known.get(entrant["scheme"])) is None:
            raise UsageError(
                f"there is no scheme {entrant['scheme']!r}. Choose from {', '.join(known)}, or "
                "define it as [schemes.NAME] in bench.toml, a --scheme-file or an experiment file."
            )
        count, name = entrant["shares"] or len(scheme.shares), name_on_server(entrant)
        shares = tuple(itertools.islice(itertools.cycle(scheme.shares), count))
        found[name] = scheme._replace(name=name, shares=shares)
    return found


def definitions(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """What `ska.toml` needs under [schemes]."""
    return {
        name: {"shares": own.shares, "kems": own.kems, "signatures": own.signatures}
        for name, own in schemes(args).items()
        if name not in SCHEMES
    }


def check(args: argparse.Namespace) -> None:
    for scheme in schemes(args).values():
        for name in {*scheme.shares, *scheme.kems}:
            try:
                kem.find(name)
                scheme.check_fit()
            except SkaError as error:
                raise UsageError(f"cannot use the scheme {scheme.name}: {error}") from None
    if getattr(args, "ticket", None):
        if args.kms:
            raise UsageError("give --kms to the serving side, and --vault cosmian here")
    elif "cosmian" in (args.vault or ()) and not args.kms:
        raise UsageError("--vault cosmian needs --kms FILE, as for `ska init --kms`")
