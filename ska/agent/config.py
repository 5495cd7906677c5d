"""`agent.toml`: its settings."""

import os
import re
from base64 import b64decode
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from msgspec import Meta, field

from ska.agent.folder import Folder
from ska.agent.outputs.wireguard.refresh import Timing
from ska.agent.outputs.wireguard.settings import Peer, WireGuard
from ska.common import settings
from ska.common.addresses import Address, read_address
from ska.common.durations import read_duration
from ska.common.settings import Section, between
from ska.errors import ConfigError, InputError
from ska.protocol import names

FILE = "agent.toml"
LISTEN = "127.0.0.1:8014"
REKEY_EVERY = "1d"
PORT = 51900
PERIOD = 120
# WireGuard allows itself the same minute between wanting a handshake and dropping a session.
GRACE = 60

_INTERFACE = re.compile(r"[a-zA-Z0-9_=+.][a-zA-Z0-9_=+.-]{0,14}")

_Duration = Annotated[int | str, Meta(description='a time, such as 90, "2m" or "30d"')]
_Address = Annotated[str, Meta(description='an address in quotes, such as "HOST:PORT"')]


class _PeerSection(Section, frozen=True):
    public_key: str
    address: str = ""


class _WireGuardSection(Section, frozen=True):
    port: Annotated[int, between(1, 65535)] = PORT
    period: _Duration = PERIOD
    max_age: _Duration = ""
    peers: dict[str, str | dict[str, Any]] = field(default_factory=dict)


class _File(Section, frozen=True):
    format: int = 1
    listen: _Address = LISTEN
    hosts: tuple[str, ...] = ()
    metrics: _Address = ""
    rekey_every: _Duration = REKEY_EVERY
    wireguard: dict[str, _WireGuardSection] = field(default_factory=dict)


class Config(NamedTuple):
    listen: Address
    hosts: tuple[str, ...]
    metrics: Address | None
    rekey_every: float
    wireguard: tuple[WireGuard, ...]


def find(given: str | None, folder: Folder, own_name: str) -> Config:
    """Load the file that was given, or else the home's own, which need not exist."""
    usual = Path(folder.path, FILE)
    return load(Path(given) if given else usual if os.path.lexists(usual) else None, own_name)


def load(path: Path | None, own_name: str) -> Config:
    data = settings.load(path, _File) if path else _File()
    try:
        return _parse(data, own_name)
    except (ConfigError, InputError) as error:
        raise ConfigError(f"in {path}, {error}") from None


def read_schedule(value: object, what: str) -> float:
    return float("inf") if value == "never" else read_duration(value, what)


def _parse(data: _File, own_name: str) -> Config:
    interfaces = tuple(_wireguard(name, table, own_name) for name, table in data.wireguard.items())
    if len({each.port for each in interfaces}) < len(interfaces):
        raise ConfigError("two interfaces have the same port; give each its own")
    return Config(
        read_address(data.listen),
        tuple(map(_host, data.hosts)),
        read_address(data.metrics) if data.metrics else None,
        read_schedule(data.rekey_every, "rekey_every"),
        interfaces,
    )


def _host(text: str) -> str:
    try:
        return read_address(f"[{text.strip('[]')}]:1" if ":" in text else f"{text}:1").host
    except ConfigError:
        raise ConfigError(f"{text[:80]!r} is not a host; give a name or an IP address") from None


def _wireguard(name: str, table: _WireGuardSection, own_name: str) -> WireGuard:
    if not _INTERFACE.fullmatch(name) or name in ("all", "interfaces"):
        raise ConfigError(f"{name[:80]!r} is not an interface name; write [wireguard.wg0.peers]")
    period = read_duration(table.period, "period")
    max_age = period + GRACE if table.max_age == "" else read_duration(table.max_age, "max_age")
    if max_age <= period:
        raise ConfigError(f"the max_age of {name} must be longer than its period; raise it")
    peers = tuple(_peer(key, value, table.port) for key, value in table.peers.items())
    if not peers:
        raise ConfigError(
            f'{name} has no peers; under [wireguard.{name}.peers], write NAME = "PUBLIC KEY"'
        )
    if len(peers) > min(len({peer[column] for peer in peers}) for column in (0, 1)):
        raise ConfigError(f"two peers of {name} have the same name or public key; remove one")
    for peer in peers:
        if peer.name in (own_name, names.SERVER):
            raise ConfigError(f"{peer.name} cannot be a peer here; name the device at the far end")
    return WireGuard(name, table.port, Timing(period, max_age), peers)


def _peer(key: str, value: str | dict[str, Any], port: int) -> Peer:
    name = names.normalise(key)
    table = {"public_key": value} if isinstance(value, str) else value
    if "public_key" not in table:
        raise ConfigError(
            f'the peer {name} has no public key; write "{name}" = "PUBLIC KEY", '
            "with quotes around a name that has dots"
        )
    peer = settings.convert(dict(table), _PeerSection, Path())
    try:
        public_key = b64decode(peer.public_key.strip(), validate=True)
        # This also refuses the few points that would give a known shared secret.
        X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(public_key))
    except ValueError:
        # The text is never quoted: it may be a private key, pasted by mistake.
        raise ConfigError(
            f"the public key of {name} is not one; copy all 44 characters from `wg show`"
        ) from None
    if not peer.address:
        return Peer(name, public_key, None)
    text = peer.address.strip()
    has_port = "]:" in text or text.count(":") == 1
    return Peer(name, public_key, read_address(text) if has_port else Address(_host(text), port))
