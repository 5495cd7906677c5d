"""`ska.toml`: writing it, and reading it with every mistake named."""

import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ska.errors import ConfigError, InputError
from ska.protocol import names
from ska.protocol.links import DEFAULT_LIFETIME, MAX_LIFETIME
from ska.protocol.scheme import SCHEMES, Cost, Scheme

FILE = "ska.toml"
FORMAT = 1
MAX_BYTES = 1024 * 1024
PROFILES = {"default": Cost(1, 64, 1), "paper": Cost(3, 64 * 1024, 4)}

_HOST = re.compile(r"[a-z0-9_]([a-z0-9._-]{0,251}[a-z0-9])?|[0-9a-f.]*:[0-9a-f:.]*")
# What mail and the clipboard make of spaces and quotes.
_PLAIN = {0xA0: " ", 0x200B: "", 0x201C: '"', 0x201D: '"'}
# Name: default, least, most.
_NUMBERS = {
    "workers": (2, 1, 256),
    "invite_lifetime": (7 * 86_400, 1, 3650 * 86_400),
    "link_lifetime": (DEFAULT_LIFETIME, 2, MAX_LIFETIME),
    "backup_days": (30, 0, 36_500),
    "max_connections": (4096, 8, 1_000_000),
    "max_links": (4096, 2, 1_000_000),
    "max_call_rate": (500, 1, 1_000_000),
    "max_audit_rows": (1_000_000, 100, 10**12),
    "client_timeout": (20, 1, 600),
}
_OTHERS = (
    *("format", "urls", "listen", "metrics", "allow_classic", "default_scheme"),
    *("kms", "database", "argon2", "schemes"),
)

_TEMPLATE = """\
# The SKA key server. A line that starts with # and holds a setting shows its default.
# Restart `ska serve` after a change. Times are in seconds.
format = {format}

# Where devices reach the server. Invites list them all, and a device tries them in order.
urls = {urls}

# Where to listen, if not at the first URL.
# listen = "0.0.0.0:8443"

# Worker processes.
# workers = {workers}

# Serve Prometheus metrics here, over plain HTTP. Off unless set.
# metrics = "127.0.0.1:9464"

# Keep keys in Cosmian KMS, as this file describes it, and not in vault.json. Set by `ska init`.
{kms}

# Keep records in PostgreSQL, and not in store/store.sqlite.
{database}

# The scheme of an invite that names none. `ska schemes` lists them.
# default_scheme = "hybrid"

# Accept schemes that are not quantum-safe, such as classic. For benchmarks.
allow_classic = {allow_classic}

# How long an unused invite is good.
# invite_lifetime = {invite_lifetime}

# How long a link lives, up to a day. A revocation reaches every peer within this time.
# link_lifetime = {link_lifetime}

# For how many days the vault keeps a replaced storage key, so that older backups still open.
# backup_days = {backup_days}

# Open connections for each worker.
# max_connections = {max_connections}

# How long a client may take to send a request, or stay idle.
# client_timeout = {client_timeout}

# Uncollected offers and links to the server, for each device.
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


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Config(NamedTuple):
    addresses: tuple[Address, ...]
    listen: Address
    metrics: Address | None
    allow_classic: bool
    default_scheme: str
    kms: Path | None
    database: str | None
    cost: Cost
    own_schemes: dict[str, Scheme]
    workers: int
    invite_lifetime: int
    link_lifetime: int
    backup_days: int
    max_connections: int
    max_links: int
    max_call_rate: int
    max_audit_rows: int
    client_timeout: int

    def __repr__(self) -> str:
        # The database's URL may hold a password.
        return f"<Config of {self.urls[0]}>"

    @property
    def urls(self) -> tuple[str, ...]:
        return tuple(f"https://{address}" for address in self.addresses)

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


def read_url(url: str) -> Address:
    try:
        parts = urlsplit(url.strip())
        extras = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
        if parts.scheme == "https" and _HOST.fullmatch(parts.hostname or "") and not extras:
            address = Address(parts.hostname or "", 443 if parts.port is None else parts.port)
            if address.port:
                return address
    except ValueError:
        pass
    raise ConfigError("a server's URL must have the form https://HOST:PORT; correct it")


def read_address(text: str) -> Address:
    with suppress(ConfigError):
        if re.search(r":[0-9]+$", text.strip()):
            return read_url(f"https://{text.strip()}")
    raise ConfigError(f"{text[:80]!r} is not an address; write it as HOST:PORT")


def render(
    urls: list[str], cost: Cost, allow_classic: bool, kms: Path | None, database: str | None
) -> str:
    def optional(key: str, value: object, example: str) -> str:
        return f"{key} = {_toml(str(value))}" if value else f'# {key} = "{example}"'

    return _TEMPLATE.format(
        format=FORMAT,
        urls=_toml([f"https://{read_url(url)}" for url in urls]),
        kms=optional("kms", kms, "/etc/ska/kms.toml"),
        database=optional("database", database, "postgresql://ska@db.example.org/ska"),
        allow_classic=_toml(allow_classic),
        cost=cost,
        **{key: default for key, (default, _, _) in _NUMBERS.items()},
    )


def load(directory: Path) -> Config:
    path = directory / FILE
    if not path.exists():
        raise ConfigError(f"there is no key server in {directory}; run `ska init`, or check --dir")
    data = read_toml(path)
    try:
        return parse(data, directory)
    except (ConfigError, InputError) as error:
        raise ConfigError(f"in {path}, {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(
                f"{path} is over {MAX_BYTES >> 20} MiB; check that it is the right file"
            )
        data = tomllib.loads(path.read_text("utf-8-sig").translate(_PLAIN))
        repr(data)  # Fails here, and not in a later message, for a number too long to print.
        return data
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check its permissions") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8; save it again in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}; correct it") from None


def parse(data: dict[str, Any], directory: Path) -> Config:
    if (found := _get(data, "format", int, FORMAT)) != FORMAT:
        raise ConfigError(f"the format is {found} and this SKA reads {FORMAT}; update SKA")
    _only(data, (*_OTHERS, *_NUMBERS), "")
    addresses = tuple(map(read_url, _texts(data, "urls", "urls")))
    listen, metrics, kms = (_get(data, key, str, "") for key in ("listen", "metrics", "kms"))
    argon2 = _only(_get(data, "argon2", dict, {}), Cost._fields, "[argon2]")
    cost = (_get(argon2, key, int, usual) for key, usual in PROFILES["default"]._asdict().items())
    database = _get(data, "database", str, "")
    if database and not database.startswith(("postgresql://", "postgres://")):
        raise ConfigError("database must be a URL that starts with postgresql://; correct it")
    own = _get(data, "schemes", dict, {})
    config = Config(
        addresses=addresses,
        listen=read_address(listen) if listen else addresses[0],
        metrics=read_address(metrics) if metrics else None,
        allow_classic=_get(data, "allow_classic", bool, False),
        default_scheme=_get(data, "default_scheme", str, "hybrid"),
        kms=directory / kms if kms else None,
        database=database or None,
        cost=Cost(*cost).check(),
        own_schemes={scheme.name: scheme for scheme in (_scheme(own, name) for name in own)},
        **{key: _number(data, key) for key in _NUMBERS},
    )
    if len(config.own_schemes) != len(own):
        raise ConfigError("two schemes have the same name but for case; rename one")
    config.scheme(None)
    return config


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).translate({at: f"\\u{at:04x}" for at in _PLAIN})


def _only(table: dict[str, Any], known: tuple[str, ...], where: str) -> dict[str, Any]:
    for key in table:
        if key not in known:
            import difflib

            close = difflib.get_close_matches(key.lower(), known, n=1)
            advice = (
                f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
            )
            if key in (*_OTHERS, *_NUMBERS):
                advice = "move it above the first [section]"
            raise ConfigError(f"{key[:80]!r} is not a setting{where and ' of ' + where}; {advice}")
    return table


def _get(table: dict[str, Any], key: str, kind: type, default: object) -> Any:
    value = table.get(key, default)
    if type(value) is not kind:
        forms = {int: "a whole number", str: "text in quotes", bool: "true or false"}
        raise ConfigError(f"{key} must be {forms.get(kind, 'a [section]')}; correct it")
    return value


def _number(table: dict[str, Any], key: str) -> int:
    default, least, most = _NUMBERS[key]
    value: int = _get(table, key, int, default)
    if not least <= value <= most:
        raise ConfigError(f"{key} is out of range; set it from {least} to {most}")
    return value


def _texts(table: dict[str, Any], key: str, what: str) -> tuple[str, ...]:
    value = table.get(key)
    if not (value and isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise ConfigError(f'{what} must be a list of one or more texts; write {key} = ["..."]')
    return tuple(value)


def _scheme(tables: dict[str, Any], key: str) -> Scheme:
    name = names.normalise(key, "scheme")
    if name in SCHEMES:
        raise ConfigError(f"the scheme {name} is built in; give yours another name")
    columns = Scheme._fields[1:]
    table = _only(_get(tables, key, dict, None), columns, f"[schemes.{name}]")
    return Scheme(name, *(_texts(table, each, f"{each} of {name}") for each in columns)).check()
