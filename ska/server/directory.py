"""A server's directory, open: its settings, vault, store and CA."""

from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ska.common import files
from ska.common.clock import SYSTEM, Clock
from ska.common.files import StrPath
from ska.errors import ConfigError, StorageError
from ska.protocol import labels
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import combine
from ska.server import config
from ska.server.config import Config
from ska.server.store import schema, sqlite
from ska.server.store.database import Database
from ska.server.store.records import Store, has_changed_heading
from ska.server.store.tables import DamagedRecord
from ska.server.vault import Vault, VaultUnavailable
from ska.server.vault.embedded import EmbeddedVault

if TYPE_CHECKING:
    from ska.common.pki import Authority

CA = "ca.pem"
CA_KEY = "ca.key"
CREDENTIAL = "server.pem"
PROBE = "probe.pem"
"""A client certificate with its key, for health checks."""
TAGGED = "store.tagged"
"""Says that the store's rows have had tags. Else a writer could have forgeries migrated."""


class Directory:
    """Threads may share it. Opening it migrates a store of an older format."""

    def __init__(self, path: StrPath, clock: Clock = SYSTEM) -> None:
        self.path = path = Path(path).absolute()
        self.clock = clock
        self.config = config.load(path)
        with ExitStack() as stack:
            self.vault = stack.enter_context(closing(open_vault(path, self.config)))
            database = stack.enter_context(closing(open_database(path, self.config)))
            self.store = Store(database, row_key(path), self.vault)
            self._upgrade(database)
            self.deployment = self._check()
            mark_tagged(path)
            self._resources = stack.pop_all()

    def now(self) -> int:
        return int(self.clock.now())

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _upgrade(self, database: Database) -> None:
        # In this order, as another process may migrate and mark in between.
        was_tagged, heading = is_tagged(self.path), read_heading(self.path, database)
        if not heading:
            raise StorageError(
                "the store is empty or damaged; check `database` in ska.toml, or run `ska restore`"
            )
        if heading.format == schema.FORMAT:
            return
        if was_tagged:
            raise StorageError(
                "the store has gone back to an older format, whose records anyone could have "
                "written; run `ska restore` with the latest backup"
            )
        from ska.server.store import migrations

        # Tags under a damaged or foreign key would be worthless once the right one is put back.
        check_deployment(self.path, heading.deployment)
        migrations.migrate(database, row_key(self.path), trusted=True)
        if isinstance(self.vault, EmbeddedVault):
            # A damaged vault is named when a key is needed, and must not stop a revocation.
            with suppress(VaultUnavailable):
                self.vault.upgrade()

    def _check(self) -> bytes:
        try:
            with self.store.reading() as records:
                return records.meta().deployment
        except DamagedRecord:
            if heading := schema.unverified_heading(self.store.database):
                check_deployment(self.path, heading.deployment)
            raise


def open_vault(path: Path, settings: Config) -> Vault:
    """Open the vault, and refuse any configured scheme that it cannot serve."""
    opened: Vault
    if settings.kms:
        from ska.server.vault.cosmian import CosmianVault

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


def open_database(path: Path, settings: Config) -> Database:
    if settings.database:
        from ska.server.store.postgres import Postgres

        return Postgres(settings.database)
    return sqlite.Sqlite(path / sqlite.FOLDER / sqlite.FILE)


def open_authority(path: Path) -> "Authority":
    from ska.common.pki import Authority

    try:
        return Authority.load(Secret((path / CA_KEY).read_bytes()), (path / CA).read_bytes())
    except (OSError, ValueError, TypeError):
        raise StorageError(
            f"cannot load {CA} and {CA_KEY} from {path}; restore them from the directory's backup"
        ) from None


def read_deployment(path: Path) -> bytes:
    """The store may be gone, but the name of the CA also holds the deployment's id."""
    try:
        return bytes.fromhex(open_authority(path).name.removeprefix("SKA "))
    except ValueError:
        raise StorageError(
            f"{path / CA} is not the CA that `ska init` made; put that one back"
        ) from None


def read_heading(path: Path, database: Database) -> schema.Heading | None:
    """Return None if the store's first record is lost, or known to be damaged."""
    if has_changed_heading(database, row_key(path), lambda: read_deployment(path)):
        return None
    return schema.unverified_heading(database)


def check_deployment(path: Path, of_store: bytes) -> None:
    if read_deployment(path) != of_store:
        raise StorageError(
            "the store belongs to another key server; check `database` in ska.toml, "
            f"or move the folder {sqlite.FOLDER} away"
        )


def derive_key(path: Path, label: bytes, context: bytes = b"") -> Secret:
    """Return a key that every node has, that outlasts rotations, and that needs no KMS."""
    try:
        pem = (path / CA_KEY).read_bytes()
    except OSError as error:
        raise files.failure("read", path / CA_KEY, error) from None
    # Line ends may change when the file is copied.
    return combine(label, context, Secret(b"".join(pem.split())))


def row_key(path: Path) -> Secret:
    """Not a key of the vault, since a revocation must be authentic while the vault is away."""
    return derive_key(path, labels.ROW_KEY)


def is_tagged(path: Path) -> bool:
    return (path / TAGGED).exists()


def mark_tagged(path: Path) -> None:
    if not is_tagged(path):
        try:
            (path / TAGGED).touch(0o600)
            files.sync_directory(path)
        except OSError as error:
            raise files.failure("write", path / TAGGED, error) from None
