"""Network addresses and URLs as users write them, and listening on an address."""

import ipaddress
import os
import re
import socket
from contextlib import suppress
from typing import NamedTuple, NoReturn
from urllib.parse import quote, unquote

from ska.errors import ConfigError

Ip = ipaddress.IPv4Address | ipaddress.IPv6Address

_PORTS = {"http": 80, "https": 443}
_URL = re.compile(r"([a-z][a-z0-9+.-]*):/{1,3}([^/?#]*)([^?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([^:]*))?")
_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_MAX_NAME = 253
_MAX_URL = 2000
_BACKLOG = 4096


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Url(NamedTuple):
    scheme: str
    address: Address
    prefix: str
    """Empty, or a path with no slash at its end."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}{self.prefix}"

    @property
    def authority(self) -> str:
        """As the header `Host` has it."""
        host, port = self.address
        return str(Address(host.rstrip("."), port)).removesuffix(f":{_PORTS[self.scheme]}")

    @classmethod
    def read(cls, text: str) -> Url:
        """Take what curl takes. No error quotes a URL that may hold a password."""
        text = text.replace("\u200b", "").strip()
        if len(text) > _MAX_URL:
            _refuse(text, "is too long", f"keep it to {_MAX_URL} characters")
        if " " in text or not text.isprintable():
            _refuse(text, "has a space or a control character in it", "remove that")
        if not (parts := _URL.fullmatch(text)) or parts[1].lower() not in _PORTS:
            _refuse(text, "does not start with https:// or http://", "write https://HOST:PORT")
        scheme, authority, path, rest = parts.groups()
        if "@" in authority:
            _refuse(text, "has a user name", "remove that, and write https://HOST:PORT")
        if rest:
            _refuse(text, "has a query or a fragment", "remove all from the ? or # on")
        if not (split := _AUTHORITY.fullmatch(authority)):
            _refuse(text, "has a stray colon or bracket", "write an IPv6 address as [::1]:8443")
        port = split[2] or str(_PORTS[scheme.lower()])
        if not (port.isascii() and port.isdigit() and 0 < int(port) < 2**16):
            _refuse(text, "has a port that is no number from 1 to 65535", "correct it")
        return cls(scheme.lower(), Address(_read_host(text, split[1]), int(port)), _read_path(path))


def read_server_url(text: str) -> Url:
    """Read a URL that devices are to use."""
    url = Url.read(text)
    if ip := read_ip(url.address.host):
        if ip.is_unspecified:
            remedy = "give the server's own name or address, and put this one in `listen`"
            _refuse(text, "has an address to listen on, which no device can reach", remedy)
        if ip.is_multicast or str(ip) == "255.255.255.255":
            _refuse(text, "has a multicast or broadcast address", "give the server's own")
        if ip.version == 6 and ip.is_link_local:
            _refuse(text, "has a link-local address", "give a name, or a routed address")
    return url


def read_url(text: str) -> Address:
    """Read the URL of a service that speaks only HTTPS, and has no prefix."""
    with suppress(ConfigError):
        if (url := Url.read(text)).scheme == "https" and not url.prefix:
            return url.address
    raise ConfigError("a server's URL must have the form https://HOST:PORT; correct it")


def read_address(text: str) -> Address:
    with suppress(ConfigError):
        if re.fullmatch(r"[^/]*:[0-9]+", text.strip()):
            return read_url(f"https://{text.strip()}")
    raise ConfigError(f"{text[:80]!r} is not an address; write it as HOST:PORT")


def read_ip(text: str) -> Ip | None:
    """An IPv4 address is one, even in the form that a socket for both versions gives it."""
    try:
        ip = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip


def _refuse(url: str, fault: str, remedy: str) -> NoReturn:
    shown = "a URL" if set(url) & set("@?#") else f"the URL {url[:80]!r}"
    raise ConfigError(f"{shown} {fault}; {remedy}")


def _read_host(url: str, written: str) -> str:
    if written.startswith("["):
        if "%" in written:
            _refuse(url, "names an interface, which other machines lack", "remove the % and name")
        try:
            return str(ipaddress.IPv6Address(written[1:-1]))
        except ValueError:
            _refuse(url, "has no IPv6 address between its brackets", "correct it")
    if not (host := unquote(written).lower()):
        _refuse(url, "has no host", "write https://HOST:PORT")
    if not host.isascii():
        import idna

        try:
            host = idna.encode(host, uts46=True).decode()
        except UnicodeError:
            _refuse(url, "has a host that is no valid international name", "correct it")
    name = host.removesuffix(".")
    if len(name) > _MAX_NAME or not all(map(_LABEL.fullmatch, name.split("."))):
        rule = "between its dots, a name has 1 to 63 letters, digits, - and _, and 253 in all"
        _refuse(url, "has a host that is neither a name nor an address", rule)
    if not all(map(_NUMBER.fullmatch, name.split("."))):
        return host
    try:
        # This also reads the short, octal and hexadecimal forms.
        return socket.inet_ntoa(socket.inet_aton(name))
    except OSError:
        _refuse(url, "has numbers that are no IPv4 address", "correct it")


def _read_path(path: str) -> str:
    kept: list[str] = []
    for segment in path.split("/"):
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append(quote(segment, safe="%!$&'()*+,;=:@"))
    return "".join(f"/{segment}" for segment in kept)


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
    """It is left in TIME_WAIT, so for a minute the kernel gives it to no other who asks for any."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return int(probe.getsockname()[1])
