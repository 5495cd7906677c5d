"""`agent.toml`: reading it, with every mistake named."""

import difflib
import re
from base64 import b64decode
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from ska.agent.folder import FORMAT
from ska.agent.wireguard.rotation import Timing
from ska.errors import ConfigError, InputError
from ska.protocol import names
from ska.server.config import Address, read_address, read_toml

FILE = "agent.toml"
LISTEN = "127.0.0.1:8014"
REKEY_EVERY = "30d"
PORT = 51900
PERIOD = 120
# WireGuard allows itself the same minute between wanting a handshake and dropping a session.
GRACE = 60

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_INTERFACE = re.compile(r"[a-zA-Z0-9_=+.][a-zA-Z0-9_=+.-]{0,14}")
_TOP = ("format", "listen", "hosts", "metrics", "rekey_every", "wireguard")


class Peer(NamedTuple):
    name: str
    public_key: bytes
    address: Address | None


class WireGuard(NamedTuple):
    interface: str
    port: int
    timing: Timing
    peers: tuple[Peer, ...]


class Config(NamedTuple):
    listen: Address
    hosts: tuple[str, ...]
    metrics: Address | None
    rekey_every: float
    wireguard: tuple[WireGuard, ...]


def load(path: Path | None, own_name: str) -> Config:
    data = read_toml(path) if path else {}
    try:
        return _parse(data, own_name)
    except (ConfigError, InputError) as error:
        raise ConfigError(f"in {path}, {error}") from None


def read_duration(value: object, what: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9})\s*([smhd]?)", str(value).strip())
    if not match or not int(match[1]):
        raise ConfigError(f'{what} must be a time of 1 s or more; write it as 90, "2m" or "30d"')
    return int(match[1]) * _UNITS[match[2]]


def read_schedule(value: object, what: str) -> float:
    return float("inf") if value == "never" else read_duration(value, what)


def _parse(data: dict[str, Any], own_name: str) -> Config:
    if (found := data.get("format", FORMAT)) != FORMAT:
        raise ConfigError(f"the format is {found!r} and this SKA reads {FORMAT}; update SKA")
    _section(data, "the file", _TOP)
    hosts = data.get("hosts", [])
    if not isinstance(hosts, list):
        raise ConfigError('hosts must be a list; write hosts = ["name", "192.0.2.1"]')
    tables = _section(data.get("wireguard", {}), "[wireguard]")
    interfaces = tuple(_wireguard(name, table, own_name) for name, table in tables.items())
    if len({each.port for each in interfaces}) < len(interfaces):
        raise ConfigError("two interfaces have the same port; give each its own")
    return Config(
        read_address(str(data.get("listen", LISTEN))),
        tuple(_host(str(host)) for host in hosts),
        read_address(str(data["metrics"])) if "metrics" in data else None,
        read_schedule(data.get("rekey_every", REKEY_EVERY), "rekey_every"),
        interfaces,
    )


def _host(text: str) -> str:
    try:
        return read_address(f"[{text.strip('[]')}]:1" if ":" in text else f"{text}:1").host
    except ConfigError:
        raise ConfigError(f"{text[:80]!r} is not a host; give a name or an IP address") from None


def _wireguard(name: str, table: object, own_name: str) -> WireGuard:
    if not _INTERFACE.fullmatch(name) or name in ("all", "interfaces"):
        raise ConfigError(f"{name[:80]!r} is not an interface name; write [wireguard.wg0.peers]")
    settings = _section(table, f"[wireguard.{name}]", ("port", "period", "max_age", "peers"))
    port = settings.get("port", PORT)
    if type(port) is not int or not 0 < port < 65536:
        raise ConfigError(f"the port of {name} must be a number from 1 to 65535; correct it")
    period = read_duration(settings.get("period", PERIOD), "period")
    max_age = read_duration(settings.get("max_age", period + GRACE), "max_age")
    if max_age <= period:
        raise ConfigError(f"the max_age of {name} must be longer than its period; raise it")
    listed = _section(settings.get("peers", {}), f"[wireguard.{name}.peers]")
    peers = tuple(_peer(key, value, port) for key, value in listed.items())
    if not peers:
        raise ConfigError(
            f'{name} has no peers; under [wireguard.{name}.peers], write NAME = "PUBLIC KEY"'
        )
    if len(peers) > min(len({peer[column] for peer in peers}) for column in (0, 1)):
        raise ConfigError(f"two peers of {name} have the same name or public key; remove one")
    for peer in peers:
        if peer.name in (own_name, names.SERVER):
            raise ConfigError(f"{peer.name} cannot be a peer here; name the device at the far end")
    return WireGuard(name, port, Timing(period, max_age), peers)


def _peer(key: str, value: object, port: int) -> Peer:
    name = names.normalise(key)
    table = {"public_key": value} if isinstance(value, str) else value
    if not (isinstance(table, dict) and "public_key" in table):
        raise ConfigError(
            f'the peer {name} has no public key; write "{name}" = "PUBLIC KEY", '
            "with quotes around a name that has dots"
        )
    _section(table, f"the peer {name}", ("public_key", "address"))
    try:
        public_key = b64decode(str(table["public_key"]).strip(), validate=True)
        # This also refuses the few points that would give a known shared secret.
        X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(public_key))
    except ValueError:
        # The text is never quoted: it may be a private key, pasted by mistake.
        raise ConfigError(
            f"the public key of {name} is not one; copy all 44 characters from `wg show`"
        ) from None
    if "address" not in table:
        return Peer(name, public_key, None)
    text = str(table["address"]).strip()
    has_port = "]:" in text or text.count(":") == 1
    return Peer(name, public_key, read_address(text) if has_port else Address(_host(text), port))


def _section(value: object, where: str, known: Sequence[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must be a section; see the example in docs/wireguard.md")
    for key in value:
        if known and key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known)}"
            raise ConfigError(f"{key[:80]!r} is not a setting of {where}; {advice}")
    return value
