"""A server's directory: making a new one, and opening its vault, store and CA."""

import os
import shutil
import time
import tomllib
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from ska import files
from ska.errors import ConfigError, StorageError
from ska.protocol import exchange, kem
from ska.protocol.scheme import ID_BYTES
from ska.protocol.secret import Secret
from ska.server import config, database, schema, vault, wrap_keys
from ska.server.config import Config
from ska.server.database import Database
from ska.server.sealing import Sealer
from ska.server.store import Records
from ska.server.vault import EmbeddedVault, Vault

if TYPE_CHECKING:
    from ska.pki import Authority

CA = "ca.pem"
CA_KEY = "ca.key"
PROBE = "probe.pem"
"""A client certificate with its key, for health checks."""
_OURS = (config.FILE, CA, CA_KEY, PROBE, vault.FILE, database.FOLDER)


def open_vault(path: Path, settings: Config) -> Vault:
    """Open the vault, and refuse any configured scheme that it cannot serve."""
    opened: Vault
    if settings.kms:
        from ska.server.cosmian import CosmianVault

        opened = CosmianVault.from_file(settings.kms)
    else:
        opened = EmbeddedVault(path)
    for scheme in (settings.scheme(None), *settings.own_schemes.values()):
        try:
            for name in scheme.wrap_kems:
                opened.check(name)
            for name in scheme.kems:
                kem.find(name)
        except ConfigError as error:
            opened.close()
            raise ConfigError(f"cannot use the scheme {scheme.name}: {error}") from None
    return opened


def open_database(path: Path, settings: Config, *, create: bool = False) -> Database:
    if settings.database:
        from ska.server.postgres import Postgres

        return Postgres(settings.database)
    file = path / database.FOLDER / database.FILE
    if create:
        files.make_directory(file.parent)
        files.create(file, b"")
    return database.Sqlite(file)


def open_authority(path: Path) -> "Authority":
    from ska.pki import Authority

    try:
        return Authority.load(Secret((path / CA_KEY).read_bytes()), (path / CA).read_bytes())
    except (OSError, ValueError, TypeError):
        raise StorageError(
            f"cannot load {CA} and {CA_KEY} from {path}; restore them from the directory's backup"
        ) from None


def create(
    path: Path,
    urls: Sequence[str],
    profile: str,
    allow_classic: bool,
    kms: Path | None,
    database_url: str | None,
) -> None:
    from ska.pki import Authority

    if profile not in config.PROFILES:
        raise ConfigError(f"there is no profile {profile!r}; choose {' or '.join(config.PROFILES)}")
    text = config.render(list(urls), config.PROFILES[profile], allow_classic, kms, database_url)
    settings = config.parse(tomllib.loads(text), path)
    files.make_directory(path)
    for name in _OURS:
        if os.path.lexists(path / name):
            raise StorageError(
                f"{path} already holds {name}; choose another --dir, as keys are never overwritten"
            )
    deployment = os.urandom(ID_BYTES)
    authority = Authority.create(f"SKA {deployment.hex()}", use_rsa=profile == "paper")
    # Of two runs at once, only one gets past this.
    files.create(path / CA_KEY, authority.key.reveal())
    try:
        files.create(path / CA, authority.certificate)
        files.create(path / PROBE, authority.credential("probe").reveal())
        if not settings.kms:
            files.create(path / vault.FILE, EmbeddedVault.encode({}))
        files.create(path / config.FILE, text.encode())
        _create_store(path, settings, deployment)
    except BaseException:
        shutil.rmtree(path / database.FOLDER, ignore_errors=True)
        for name in _OURS:
            (path / name).unlink(missing_ok=True)
        raise


def _create_store(path: Path, settings: Config, deployment: bytes) -> None:
    with ExitStack() as stack:
        keys = stack.enter_context(closing(open_vault(path, settings)))
        db = stack.enter_context(closing(open_database(path, settings, create=True)))
        if schema.exists(db):
            raise StorageError(
                "that database already holds a key server; choose an empty one, "
                "or copy that server's directory to add a node"
            )
        now, scheme, sealer = int(time.time()), settings.scheme(None), Sealer(keys)
        with db.writing() as cursor:
            schema.create(db, cursor, deployment)
            sealer.add_generation(cursor, now)
            for name in scheme.wrap_kems:
                wrap_keys.add(cursor, name, *keys.create_wrap_key(name))
            wrap_keys.raise_request_limit(cursor, exchange.request_limit(scheme))
            Records(cursor, sealer).audit(now, "initialised", "")
