"""`ska.toml`: its settings, and the file that `ska init` writes."""

import ipaddress
import json
import re
from pathlib import Path
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta, field

from ska.common import settings
from ska.common.addresses import Address, Url, read_address, read_server_url
from ska.common.settings import Section, Texts, between
from ska.errors import ConfigError
from ska.protocol import names
from ska.protocol.links import DEFAULT_LIFETIME, MAX_LIFETIME
from ska.protocol.route import MAX_URLS
from ska.protocol.scheme import SCHEMES, Cost, Scheme

FILE = "ska.toml"
UNFINISHED = "unfinished"
"""A folder that `ska init` locks, and that holds its draft of the file."""
PROXY_PROTOCOL = "proxy-protocol"
_BEHIND_A_PROXY = "127.0.0.1:8080"
PROFILES = {"default": Cost(1, 64, 1), "paper": Cost(3, 64 * 1024, 4)}

_TEMPLATE = """\
# The SKA key server. A line that starts with # and holds a setting shows its default.
# Restart `ska serve` after a change. Times are in seconds.
format = {format}

# Where devices reach the server, in the order that they try. They learn a change as they sync.
# https means mutual TLS. With an http URL, the port takes plain HTTP as well.
urls = {urls}

# Where to listen, if not at the first URL.
{listen}

# Set this if a proxy ends TLS and passes on plain HTTP: the file of its CA, or "system".
{proxy_ca}

# The addresses or networks of proxies whose word on a client's address counts, and how they give
# it: the name of a header, or "proxy-protocol".
# proxies = []
# client_address = "{client_address}"

# The CAs of mutual TLS. To replace the first, set [1, 2], let every device sync, then set [2].
# ca_generations = [1]

# Worker processes.
# workers = {workers}

# Serve Prometheus metrics here, over plain HTTP. Off unless set.
# metrics = "127.0.0.1:9464"

# The vault that this file describes, and not vault.json. Only `ska vault move` may change it.
{kms}

# Keep records in PostgreSQL, and not in store/store.sqlite.
{database}

# The scheme of an invite that names none. `ska schemes` lists them.
# default_scheme = "hybrid"

# Accept schemes that are not quantum-safe, such as classic. For benchmarks.
allow_classic = {allow_classic}

# How long an unused invite is good.
# invite_lifetime = {invite_lifetime}

# How long a link lives, up to 14 days. Devices ride out an outage of two thirds of this time,
# and a device that is cut off from the server learns of no revocation for all of it.
# link_lifetime = {link_lifetime}

# For how many days the vault keeps a replaced storage key, so that older backups still open.
# backup_days = {backup_days}

# Open connections for each worker.
# max_connections = {max_connections}

# How long a client may take to send a request, or stay idle.
# client_timeout = {client_timeout}

# Waiting watches of agents, for each worker. They do not count as connections.
# max_watches = {max_watches}

# For each device, the peers that have yet to fetch its offers.
# max_links = {max_links}

# Calls a second, for each device and worker.
# max_call_rate = {max_call_rate}

# Past this many rows, the audit log loses its oldest.
# max_audit_rows = {max_audit_rows}

# The Argon2id cost of new invites. Shares are 256 random bits, so a higher cost adds no security.
[argon2]
passes = {cost.passes}
memory_kib = {cost.memory_kib}
lanes = {cost.lanes}

# A scheme of your own: the KEM of each of 2 to 16 shares, then the device's own algorithms.
# [schemes.strong]
# shares = ["ML-KEM-1024", "X25519", "ML-KEM-1024"]
# kems = ["ML-KEM-1024", "X25519"]
# signatures = ["ML-DSA-87", "Ed25519"]
"""


class Argon2(Section, frozen=True):
    passes: int = PROFILES["default"].passes
    memory_kib: int = PROFILES["default"].memory_kib
    lanes: int = PROFILES["default"].lanes


class OwnScheme(Section, frozen=True):
    shares: Texts
    kems: Texts
    signatures: Texts


class Config(Section, frozen=True, kw_only=True):
    newest: ClassVar[int] = 2

    format: int = 1
    written_urls: Texts = field(name="urls")
    written_listen: str = field(name="listen", default="")
    written_metrics: str = field(name="metrics", default="")
    proxy_ca: str = ""
    written_proxies: tuple[str, ...] = field(name="proxies", default=())
    client_address: str = "X-Forwarded-For"
    ca_generations: Annotated[
        tuple[Annotated[int, between(1, 1_000_000)], ...],
        Meta(
            min_length=1, max_length=2, description="a list of one or two numbers, such as [1, 2]"
        ),
    ] = (1,)
    allow_classic: bool = False
    default_scheme: str = "hybrid"
    kms: Path | None = None
    database: str = ""
    argon2: Argon2 = Argon2()
    written_schemes: dict[str, OwnScheme] = field(name="schemes", default_factory=dict)
    workers: Annotated[int, between(1, 256)] = 2
    invite_lifetime: Annotated[int, between(1, 3650 * 86_400)] = 7 * 86_400
    written_lifetime: Annotated[int, between(2, MAX_LIFETIME)] = field(
        name="link_lifetime", default=0
    )
    backup_days: Annotated[int, between(0, 36_500)] = 30
    max_connections: Annotated[int, between(8, 1_000_000)] = 4096
    max_watches: Annotated[int, between(0, 1_000_000)] = 16_384
    max_links: Annotated[int, between(2, 1_000_000)] = 4096
    max_call_rate: Annotated[int, between(1, 1_000_000)] = 500
    max_audit_rows: Annotated[int, between(100, 10**12)] = 1_000_000
    client_timeout: Annotated[int, between(1, 600)] = 20

    def __post_init__(self) -> None:
        if self.database and not self.database.startswith(("postgresql://", "postgres://")):
            raise ConfigError("database must be a URL that starts with postgresql://; correct it")
        if len(self.own_schemes) != len(self.written_schemes):
            raise ConfigError("two schemes have the same name but for case; rename one")
        for name in self.own_schemes.keys() & SCHEMES.keys():
            raise ConfigError(f"the scheme {name} is built in; give yours another name")
        if len(self.written_urls) > MAX_URLS:
            raise ConfigError(f"there are over {MAX_URLS} urls; list fewer")
        if self.proxy_ca and not self.written_listen:
            raise ConfigError(
                "with proxy_ca the URL is the proxy's, and not where to listen; "
                f'add listen = "{_BEHIND_A_PROXY}", or the like'
            )
        if not (self.proxy_ca.isprintable() and re.fullmatch(r"[\w-]+", self.client_address, re.A)):
            raise ConfigError(
                f'client_address must be a header\'s name or "{PROXY_PROTOCOL}", '
                "and proxy_ca one line; correct them"
            )
        # Reading each of these checks it.
        _ = self.urls, self.proxies, self.listen, self.metrics, self.cost, self.scheme(None)

    def __repr__(self) -> str:
        # The database's URL may hold a password.
        return f"<Config of {self.urls[0]}>"

    @property
    def addresses(self) -> tuple[Address, ...]:
        return tuple(url.address for url in self._urls)

    @property
    def urls(self) -> tuple[str, ...]:
        return tuple(map(str, self._urls))

    @property
    def _urls(self) -> tuple[Url, ...]:
        return tuple(dict.fromkeys(map(read_server_url, self.written_urls)))

    @property
    def takes_plain_http(self) -> bool:
        return bool(self.proxy_ca) or any(url.scheme == "http" for url in self._urls)

    @property
    def proxies(self) -> tuple[ipaddress.IPv4Network | ipaddress.IPv6Network, ...]:
        try:
            return tuple(ipaddress.ip_network(each.strip(), False) for each in self.written_proxies)
        except ValueError:
            raise ConfigError(
                'proxies must be addresses or networks, such as "10.0.0.0/24"; correct it'
            ) from None

    @property
    def listen(self) -> Address:
        return read_address(self.written_listen) if self.written_listen else self.addresses[0]

    @property
    def metrics(self) -> Address | None:
        return read_address(self.written_metrics) if self.written_metrics else None

    @property
    def link_lifetime(self) -> int:
        """Format 1 had a default of an hour, and an upgrade keeps it."""
        return self.written_lifetime or (DEFAULT_LIFETIME if self.format > 1 else 3600)

    @property
    def cost(self) -> Cost:
        return Cost(*msgspec.structs.astuple(self.argon2)).check()

    @property
    def own_schemes(self) -> dict[str, Scheme]:
        found = (
            Scheme(names.normalise(name, "scheme"), *msgspec.structs.astuple(columns)).check()
            for name, columns in self.written_schemes.items()
        )
        return {scheme.name: scheme for scheme in found}

    @property
    def schemes(self) -> dict[str, Scheme]:
        return SCHEMES | self.own_schemes

    def allows(self, scheme: Scheme) -> bool:
        return self.allow_classic or scheme.quantum_safe

    def scheme(self, name: str | None) -> Scheme:
        name = names.normalise(self.default_scheme if name is None else name, "scheme")
        if name not in self.schemes:
            raise ConfigError(f"there is no scheme {name}; choose from {', '.join(self.schemes)}")
        if not self.allows(self.schemes[name]):
            raise ConfigError(
                f"the scheme {name} is not quantum-safe; choose another, "
                f"or set allow_classic = true in {FILE}"
            )
        return self.schemes[name]


def render(
    urls: list[str],
    cost: Cost,
    allow_classic: bool,
    kms: Path | None,
    database: str | None,
    listen: str | None = None,
    proxy_ca: str | None = None,
) -> str:
    values = {each.name: each.default for each in msgspec.structs.fields(Config)} | {
        "urls": _toml([str(read_server_url(url)) for url in urls]),
        "listen": _optional("listen", listen or (proxy_ca and _BEHIND_A_PROXY), "0.0.0.0:8443"),
        "proxy_ca": _optional("proxy_ca", proxy_ca, "system"),
        "kms": kms_line(kms),
        "database": _optional("database", database, "postgresql://ska@db.example.org/ska"),
        "allow_classic": _toml(allow_classic),
        "cost": cost,
        "format": Config.newest,
        "link_lifetime": DEFAULT_LIFETIME,
    }
    return _TEMPLATE.format_map(values)


def load(directory: Path) -> Config:
    if (directory / UNFINISHED / FILE).exists():
        raise ConfigError(f"`ska init` has not finished in {directory}; run it again")
    if not (directory / FILE).exists():
        raise ConfigError(f"there is no key server in {directory}; run `ska init`, or check --dir")
    return settings.load(directory / FILE, Config)


def kms_line(kms: Path | None) -> str:
    return _optional("kms", kms, "/etc/ska/kms.toml")


def _optional(key: str, value: object, example: str) -> str:
    return f"{key} = {_toml(str(value))}" if value else f'# {key} = "{example}"'


def _toml(value: object) -> str:
    escapes = {at: f"\\u{at:04x}" for at in settings.PLAIN}
    return json.dumps(value, ensure_ascii=False).translate(escapes)
