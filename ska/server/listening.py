"""Taking a TCP address, for the key server and the agent."""

import os
import socket

from ska.errors import ConfigError
from ska.server.config import Address


def bind(wanted: Address, where: str) -> socket.socket:
    """Listen on the host's first address, IPv4 before IPv6. `where` says how to give another."""
    try:
        found = socket.getaddrinfo(*wanted, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0])
        return socket.create_server(address, family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(
            f"cannot listen on {wanted}: {reason}; "
            f"stop what uses it, or give another address {where}"
        ) from None
