"""Network addresses as users write them, and listening on one."""

import os
import re
import socket
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from ska.errors import ConfigError

_HOST = re.compile(r"[a-z0-9_]([a-z0-9._-]{0,251}[a-z0-9])?|[0-9a-f.]*:[0-9a-f:.]*")
_BACKLOG = 4096


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def read_url(url: str) -> Address:
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        extras = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
        if parts.scheme == "https" and _HOST.fullmatch(parts.hostname or "") and not extras:
            address = Address(parts.hostname or "", 443 if parts.port is None else parts.port)
            if address.port:
                return address
    raise ConfigError("a server's URL must have the form https://HOST:PORT; correct it")


def read_address(text: str) -> Address:
    with suppress(ConfigError):
        if re.search(r":[0-9]+$", text.strip()):
            return read_url(f"https://{text.strip()}")
    raise ConfigError(f"{text[:80]!r} is not an address; write it as HOST:PORT")


def bind(wanted: Address, where: str) -> socket.socket:
    """Listen on the host's first address, IPv4 before IPv6. `where` says how to give another."""
    try:
        found = socket.getaddrinfo(*wanted, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0])
        both = family == socket.AF_INET6
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(
            f"cannot listen on {wanted}: {reason}; "
            f"stop what uses it, or give another address {where}"
        ) from None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
