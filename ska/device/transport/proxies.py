"""The forward proxy that the environment names for a URL."""

import ipaddress
import os
import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote_to_bytes
from urllib.request import getproxies_environment

import httpcore

from ska.common.addresses import Url, read_ip
from ska.errors import ConfigError


class Proxy(NamedTuple):
    name: str
    """For messages. It holds no password."""
    settings: httpcore.Proxy


def proxy_for(url: Url) -> Proxy | None:
    variable = f"{url.scheme.upper()}_PROXY"
    if variable not in os.environ and variable.lower() not in os.environ:
        return None  # Python's own search decodes the whole environment, twice.
    named = getproxies_environment()
    written = named.get(url.scheme, "").strip()
    if not written or any(_covers(each, url) for each in re.split(r"[,\s]+", named.get("no", ""))):
        return None
    scheme, _, rest = written.partition("://") if "://" in written else ("http", "", written)
    login, _, where = rest.rpartition("@")
    try:
        own = Url.read(f"{scheme}://{where}")
    except ConfigError as error:
        raise ConfigError(f"in {variable}, {error}") from None
    user, _, password = login.partition(":")
    host, port = own.address
    return Proxy(
        f"the proxy {own.address} that {variable} names",
        httpcore.Proxy(
            httpcore.URL(scheme=own.scheme, host=host, port=port, target="/"),
            auth=(unquote_to_bytes(user), unquote_to_bytes(password)) if login else None,
        ),
    )


def _covers(entry: str, url: Url) -> bool:
    """Python's own reading of `NO_PROXY` knows no networks, which curl's and Go's do."""
    if entry == "*":
        return True
    entry, host = entry.lower(), url.address.host.rstrip(".")
    if not read_ip(entry):
        entry = entry.removesuffix(f":{url.address.port}")
    if ip := read_ip(host):
        with suppress(ValueError):
            return ip in ipaddress.ip_network(re.sub(r"[\[\]]", "", entry), strict=False)
        return False
    return f".{host}".endswith("." + entry.removeprefix("*").strip("."))
