"""TLS 1.3 between two devices, with a new session key as the preshared key of each connection."""

import ssl
from collections.abc import Collection

from ska.common import handshakes
from ska.device import Device
from ska.errors import InputError, KeyUnavailable
from ska.protocol import keyid, names


def client_context(device: Device, peer: str) -> ssl.SSLContext:
    """For connections to `peer`. A server that lacks the key is refused, whatever it shows."""
    peer = names.normalise(peer)

    def take() -> tuple[str, bytes]:
        key = device.session(peer, bits=8 * handshakes.SESSION_PSK_BYTES)
        return f"{device.name} {key.id}", key.reveal()

    return handshakes.psk_client(take)


def server_context(device: Device, peers: Collection[str] | None = None) -> ssl.SSLContext:
    """For connections from `peers`, or from any device that may link with this one."""
    if isinstance(peers, str):
        raise InputError('peers is a list of names; write ["NAME"]')
    allowed = None if peers is None else set(map(names.normalise, peers))

    def find(identity: str) -> bytes:
        name, _, key_id = identity.partition(" ")
        if names.normalise(name) != name or (allowed is not None and name not in allowed):
            raise KeyUnavailable("the client is not among this context's peers; add it there")
        if keyid.parse(key_id).length != handshakes.SESSION_PSK_BYTES:
            raise KeyUnavailable("the client named a key that is not for TLS; use client_context")
        return device.collect(name, key_id).reveal()

    return handshakes.psk_server(find)


def client_name(connection: ssl.SSLSocket | ssl.SSLObject) -> str:
    """The device that a server's connection is from, once the handshake is done."""
    psk = handshakes.psk_of(connection)
    if not (
        connection.server_side and connection.version() and connection.session_reused and psk.key
    ):
        raise InputError("this connection was not keyed by SKA; accept it with server_context")
    return psk.identity.partition(" ")[0]
