"""Reading and changing an interface with `wg`, which serves kernel and userspace alike."""

import itertools
import os
import subprocess
from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from ska.common import files
from ska.errors import ConfigError
from ska.protocol.crypto.secret import KEY_BYTES, Secret

_NONE = "(none)"
_SECONDS = 10
_PEERS_PER_COMMAND = 128


class NoInterface(ConfigError):
    """The interface is not there, so it holds no key."""


class PeerState(NamedTuple):
    key: Secret | None
    endpoint: str | None
    allowed_ips: tuple[str, ...]
    handshake_at: int
    """A Unix time, or 0."""
    received_bytes: int
    keepalive: str


class Interface(NamedTuple):
    private_key: Secret | None
    public_key: bytes
    fwmark: int
    peers: dict[bytes, PeerState]


def spell(key: bytes) -> str:
    return b64encode(key).decode()


def read(name: str) -> Interface:
    try:
        return _parse(_wg(name, "show", name, "dump"))
    except ValueError:
        # The dump is never quoted: it holds keys.
        raise ConfigError(
            f"cannot read what `wg show {name} dump` prints; install `wg` from wireguard-tools"
        ) from None


def traffic(name: str) -> list[str]:
    """The interface's counters, which cost no process to read. Empty if it is not there."""
    try:
        with open("/proc/self/net/dev", errors="replace") as lines:
            return [line for line in lines if line.lstrip().startswith(f"{name}:")]
    except OSError as error:
        raise files.failure("read", "/proc/self/net/dev", error) from None


def _parse(dump: str) -> Interface:
    own, *rows = (line.split("\t") for line in dump.splitlines())
    peers = {
        b64decode(public): PeerState(
            _secret(key),
            None if endpoint == _NONE else endpoint,
            () if allowed == _NONE else tuple(allowed.split(",")),
            int(handshake),
            int(received),
            keepalive,
        )
        for public, key, endpoint, allowed, handshake, received, _, keepalive in rows
    }
    private, public, _, fwmark = own
    return Interface(
        _secret(private),
        b"" if public == _NONE else b64decode(public),
        0 if fwmark == "off" else int(fwmark, 16),
        peers,
    )


def install(name: str, keys: Mapping[bytes, Secret], cut: Collection[bytes] = ()) -> None:
    """Set the keys of existing peers, then discard the traffic keys of those in `cut`."""
    waiting = iter(keys.items())
    while some := list(itertools.islice(waiting, _PEERS_PER_COMMAND)):
        with ExitStack() as stack:
            pipes = [_pipe(stack, key) for _, key in some]
            words = (
                ("peer", spell(peer), "preshared-key", f"/dev/fd/{pipe}")
                for (peer, _), pipe in zip(some, pipes, strict=True)
            )
            _wg(name, "set", name, *itertools.chain.from_iterable(words), pipes=pipes)
    if cut:
        # Read again, as a handshake may have slipped in ahead of the key. One that the peer has
        # yet to confirm shows only in the bytes received.
        for peer, state in read(name).peers.items():
            if peer in cut and state.received_bytes:
                _recreate(name, peer, state, keys[peer])


def close(name: str, is_ours: Callable[[bytes], bool]) -> None:
    """Give each of our peers a key that nobody else has."""
    try:
        present = read(name).peers
    except NoInterface:
        return
    keys = {peer: Secret(os.urandom(KEY_BYTES)) for peer in present if is_ours(peer)}
    install(name, keys, {peer for peer in keys if present[peer].key is None})


def _recreate(name: str, peer: bytes, state: PeerState, key: Secret) -> None:
    """Only removal ends a session. One command does both, so a crash cannot lose the peer."""
    networks = state.allowed_ips
    # One argument holds 128 KiB at most, and `wg` adds up the lists.
    lists = (",".join(networks[at : at + 1000]) for at in range(0, len(networks), 1000))
    with ExitStack() as stack:
        pipe = _pipe(stack, key)
        _wg(
            name,
            *("set", name, "peer", spell(peer), "remove", "peer", spell(peer)),
            *("preshared-key", f"/dev/fd/{pipe}", "persistent-keepalive", state.keepalive),
            *(("endpoint", state.endpoint) if state.endpoint else ()),
            *(word for some in lists for word in ("allowed-ips", some)),
            pipes=[pipe],
        )


def _pipe(stack: ExitStack, key: Secret) -> int:
    # To `wg`, an empty file or all zeros mean "no preshared key".
    if len(key) != KEY_BYTES or key == Secret(bytes(KEY_BYTES)):
        raise ValueError("not a preshared key")
    reader, writer = os.pipe()
    stack.callback(os.close, reader)
    with open(writer, "wb") as file:
        file.write(b64encode(key.reveal()) + b"\n")
    return reader


def _secret(text: str) -> Secret | None:
    return None if text == _NONE else Secret(b64decode(text))


def _wg(name: str, *words: str, pipes: Sequence[int] = ()) -> str:
    try:
        done = subprocess.run(
            ["wg", *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_SECONDS,
            pass_fds=pipes,
            env=os.environ | {"LC_ALL": "C"},
            # Ctrl-C is for the agent, which still has keys to replace.
            process_group=0,
        )
    except FileNotFoundError:
        raise ConfigError("cannot find `wg`; install wireguard-tools") from None
    except subprocess.TimeoutExpired:
        raise ConfigError(f"`wg` gets no answer from {name}; restart the interface") from None
    except OSError as error:
        raise ConfigError(f"cannot run `wg`: {error.strerror}; check the agent's limits") from None
    if done.returncode == 0:
        return done.stdout
    cause = done.stderr.strip().rpartition(": ")[2]
    if cause in ("Operation not permitted", "Permission denied"):
        raise ConfigError(
            f"no permission to manage the interface {name}; "
            "run the agent as root, or with CAP_NET_ADMIN for the kernel's WireGuard"
        )
    if cause in ("No such device", "Protocol not supported", "Operation not supported"):
        raise NoInterface(
            f"there is no WireGuard interface {name}; bring it up with `wg-quick up {name}`, "
            "or check its name with `wg show interfaces` as root"
        )
    raise ConfigError(f"`wg {words[0]} {name}` failed: {cause}; check the interface")
