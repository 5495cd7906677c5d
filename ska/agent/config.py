"""`agent.toml`: its settings."""

import os
import re
from base64 import b64decode
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from msgspec import Meta, field

from ska.agent.folder import Folder
from ska.agent.outputs.refresh import Timing
from ska.agent.outputs.settings import File, Peer, Settings, StrongSwan, WireGuard
from ska.common import settings
from ska.common.addresses import Address, read_address
from ska.common.durations import read_duration
from ska.common.settings import Section, Texts, between
from ska.errors import ConfigError, InputError
from ska.protocol import names

FILE = "agent.toml"
LISTEN = "127.0.0.1:8014"
REKEY_EVERY = "1d"
PORT = 51900
PERIOD = 120
VICI = Path("/var/run/charon.vici")
# WireGuard allows itself the same minute between wanting a handshake and dropping a session.
GRACE = 60

_INTERFACE = re.compile(r"[a-zA-Z0-9_=+.][a-zA-Z0-9_=+.-]{0,14}")

_Duration = Annotated[int | str, Meta(description='a time, such as 90, "2m" or "30d"')]
_Address = Annotated[str, Meta(description='an address in quotes, such as "HOST:PORT"')]


class _PeerSection(Section, frozen=True):
    public_key: str
    address: str = ""


class _OutputSection(Section, frozen=True, kw_only=True):
    port: Annotated[int, between(1, 65535)] = PORT
    period: _Duration = PERIOD
    max_age: _Duration = ""


class _WireGuardSection(_OutputSection, frozen=True):
    peers: Annotated[
        Literal["all"] | dict[str, str | dict[str, Any]],
        Meta(description='"all", or a section of names and public keys'),
    ] = field(default_factory=dict)
    except_: tuple[str, ...] = field(default=(), name="except")


class _StrongSwanSection(_OutputSection, frozen=True):
    peer: str
    address: str = ""
    socket: Path = VICI


class _FileSection(_OutputSection, frozen=True):
    peer: str
    path: Path
    address: str = ""
    run: Texts = ()


class _File(Section, frozen=True):
    format: int = 1
    listen: _Address = LISTEN
    hosts: tuple[str, ...] = ()
    metrics: _Address = ""
    rekey_every: _Duration = REKEY_EVERY
    wireguard: dict[str, _WireGuardSection] = field(default_factory=dict)
    strongswan: dict[str, _StrongSwanSection] = field(default_factory=dict)
    file: dict[str, _FileSection] = field(default_factory=dict)


class Config(NamedTuple):
    listen: Address
    hosts: tuple[str, ...]
    metrics: Address | None
    rekey_every: float
    outputs: tuple[Settings, ...]


def find(given: str | None, folder: Folder, own_name: str) -> Config:
    """Load the file that was given, or else the home's own, which need not exist."""
    usual = Path(folder.path, FILE)
    return load(Path(given) if given else usual if os.path.lexists(usual) else None, own_name)


def load(path: Path | None, own_name: str) -> Config:
    data = settings.load(path, _File) if path else _File()
    try:
        return _parse(data, own_name, path.absolute().parent if path else Path())
    except (ConfigError, InputError) as error:
        raise ConfigError(f"in {path}, {error}") from None


def read_schedule(value: object, what: str) -> float:
    return float("inf") if value == "never" else read_duration(value, what)


def _parse(data: _File, own_name: str, folder: Path) -> Config:
    interfaces = [_wireguard(name, table) for name, table in data.wireguard.items()]
    if len({each.port for each in interfaces}) < len(interfaces):
        raise ConfigError("two interfaces have the same port; give each its own")
    key_files = [_file(name, table, folder) for name, table in data.file.items()]
    if len({each.path for each in key_files}) < len(key_files):
        raise ConfigError("two files have the same path; give each its own")
    connections = [
        StrongSwan(*_for_one_peer(name, table), str(table.socket))
        for name, table in data.strongswan.items()
    ]
    outputs: tuple[Settings, ...] = (*interfaces, *connections, *key_files)
    for peer in (peer for each in outputs for peer in each.peers):
        if peer.name in (own_name, names.SERVER):
            raise ConfigError(f"{peer.name} cannot be a peer here; name the device at the far end")
    return Config(
        read_address(data.listen),
        tuple(map(_host, data.hosts)),
        read_address(data.metrics) if data.metrics else None,
        read_schedule(data.rekey_every, "rekey_every"),
        outputs,
    )


def _host(text: str) -> str:
    try:
        return read_address(f"[{text.strip('[]')}]:1" if ":" in text else f"{text}:1").host
    except ConfigError:
        raise ConfigError(f"{text[:80]!r} is not a host; give a name or an IP address") from None


def _timing(name: str, table: _OutputSection) -> Timing:
    period = read_duration(table.period, "period")
    max_age = period + GRACE if table.max_age == "" else read_duration(table.max_age, "max_age")
    if max_age <= period:
        raise ConfigError(f"the max_age of {name} must be longer than its period; raise it")
    return Timing(period, max_age)


def _for_one_peer(
    name: str, table: _StrongSwanSection | _FileSection
) -> tuple[str, int, Timing, tuple[Peer]]:
    if not (0 < len(name) <= 200 and name.isprintable()):
        raise ConfigError(f"{name[:80]!r} is not a name for an output; choose a plain one")
    peer = Peer(names.normalise(table.peer), b"", _address(table.address, table.port))
    return name, table.port, _timing(name, table), (peer,)


def _file(name: str, table: _FileSection, folder: Path) -> File:
    run = table.run
    if any("\0" in word for word in run):
        raise ConfigError(f"the command of {name} has a null character; remove it")
    if run and "/" in run[0]:
        run = str(folder / os.path.expanduser(run[0])), *run[1:]
    return File(*_for_one_peer(name, table), os.path.normpath(table.path), run)


def _wireguard(name: str, table: _WireGuardSection) -> WireGuard:
    if not _INTERFACE.fullmatch(name) or name in ("all", "interfaces"):
        raise ConfigError(f"{name[:80]!r} is not an interface name; write [wireguard.wg0.peers]")
    timing = _timing(name, table)
    if table.peers == "all":
        spared = frozenset(_public_key(text, "a peer under except") for text in table.except_)
        return WireGuard(name, table.port, timing, (), spared)
    if table.except_:
        raise ConfigError(f'except goes only with peers = "all"; remove it from {name}')
    peers = tuple(_peer(key, value, table.port) for key, value in table.peers.items())
    if not peers:
        raise ConfigError(
            f'{name} has no peers; write peers = "all", '
            f'or NAME = "PUBLIC KEY" under [wireguard.{name}.peers]'
        )
    if len(peers) > min(len({peer[column] for peer in peers}) for column in (0, 1)):
        raise ConfigError(f"two peers of {name} have the same name or public key; remove one")
    return WireGuard(name, table.port, timing, peers)


def _peer(key: str, value: str | dict[str, Any], port: int) -> Peer:
    name = names.normalise(key)
    table = {"public_key": value} if isinstance(value, str) else value
    if "public_key" not in table:
        raise ConfigError(
            f'the peer {name} has no public key; write "{name}" = "PUBLIC KEY", '
            "with quotes around a name that has dots"
        )
    peer = settings.convert(dict(table), _PeerSection, Path())
    return Peer(name, _public_key(peer.public_key, name), _address(peer.address, port))


def _public_key(text: str, name: str) -> bytes:
    try:
        public_key = b64decode(text.strip(), validate=True)
        # This also refuses the few points that would give a known shared secret.
        X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(public_key))
    except ValueError:
        # The text is never quoted: it may be a private key, pasted by mistake.
        raise ConfigError(
            f"the public key of {name} is not one; copy all 44 characters from `wg show`"
        ) from None
    return public_key


def _address(text: str, port: int) -> Address | None:
    if not (text := text.strip()):
        return None
    has_port = "]:" in text or text.count(":") == 1
    return read_address(text) if has_port else Address(_host(text), port)
