"""The settings for a connection to PostgreSQL: the URL's, libpq's other sources, then ours."""

import ipaddress
import os
import re
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import PGconn

from ska.errors import ConfigError
from ska.server.store.database import StoreUnavailable

_DEFAULTS = {
    "fallback_application_name": "ska",
    # Of several hosts, libpq would settle for a standby.
    "target_session_attrs": "read-write",
    # These notice a host that vanished without closing its connections.
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "2",
    "tcp_user_timeout": "15000",
}
_PLAIN_USER_PART = re.compile(r"postgres(ql)?://([^/@]*@)?[^@]*")


def read_url(url: str) -> dict[str, Any]:
    """Return what the URL itself sets. libpq's errors would quote a password that it misread."""
    with suppress(psycopg.Error, UnicodeError):
        if _PLAIN_USER_PART.fullmatch(url):
            return conninfo_to_dict(url)
    raise ConfigError(
        "the database's URL must have the form postgresql://USER:PASSWORD@HOST:PORT/NAME, with "
        "only libpq's options; write @ / % and space in a password as %40 %2F %25 and %20"
    )


def complete(given: dict[str, Any]) -> dict[str, Any]:
    """Call it for each connection, as a service file may change."""
    found = _from_all_sources(given)
    wanted = (*_DEFAULTS, "host", "hostaddr", "port")
    settings = _DEFAULTS | {key: found[key] for key in wanted if key in found} | given
    places = zip_longest(*(settings.get(key, "").split(",") for key in ("hostaddr", "host")))
    if not all(_is_this_machine(address or host or "") for address, host in places):
        # By default libpq trusts whoever answers, who could then undo a revocation.
        chosen = None if "PGREQUIRESSL" in os.environ else found.get("sslmode")
        settings.setdefault("sslmode", chosen or os.environ.get("PGSSLMODE", "verify-full"))
    # Without it, a database in SQL_ASCII gives bytes for text.
    return settings | {"client_encoding": "UTF8"}


def _from_all_sources(given: dict[str, Any]) -> dict[str, str]:
    """Return what the URL, a service file and the environment change of libpq's defaults.

    libpq merges them only in order to connect. An invalid option stops it right after that.
    """
    unopened = PGconn.connect_start(make_conninfo(**given | {"channel_binding": "none"}).encode())
    try:
        changed = (each for each in unopened.info if each.val != each.compiled)
        return {each.keyword.decode(): os.fsdecode(each.val) for each in changed if each.val}
    finally:
        unopened.finish()


def _is_this_machine(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host in ("", "localhost") or host.startswith(("/", "@"))


def check_durable(connection: psycopg.Connection[Any]) -> None:
    """No session can set this one. Without it, a power cut could undo a revocation."""
    if connection.execute("SHOW fsync").fetchone() != ("on",):
        raise StoreUnavailable(
            "cannot use the PostgreSQL store: it has fsync off, so a power cut could undo what "
            "SKA has acknowledged; set fsync = on there, and reload it"
        )
