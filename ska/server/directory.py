"""A server's directory, open: its settings, vault, store and CA."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec import structs

from ska.common import files
from ska.common.clock import SYSTEM, Clock
from ska.common.files import StrPath
from ska.errors import ConfigError, SkaError, StorageError
from ska.protocol import labels
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import combine
from ska.protocol.encoding import number
from ska.protocol.route import SYSTEM_CAS, Route
from ska.server import config, keystone
from ska.server.config import Config
from ska.server.keystone import Keystone
from ska.server.store import schema, sqlite
from ska.server.store.database import Database
from ska.server.store.records import Store, has_changed_heading
from ska.server.store.rows import MetaRow
from ska.server.store.tables import DamagedRecord
from ska.server.vault import KeyLost, Vault, VaultUnavailable, kinds, pending

if TYPE_CHECKING:
    from ska.common.pki import CertificateAuthority


CA = "ca.pem"
CA_KEY = "ca.key"
CREDENTIAL = "server.pem"
PROBE = "probe.pem"
"""A client certificate with its key, for health checks."""


class Directory:
    """Threads may share it. Opening it migrates a store of an older format."""

    def __init__(self, path: StrPath, clock: Clock = SYSTEM) -> None:
        self.path = path = Path(path).absolute()
        self.clock = clock
        self.config = config.load(path)
        with ExitStack() as stack:
            in_use = with_vault_in_use(path, self.config)
            self.kms = in_use.kms
            self.vault = stack.enter_context(closing(open_vault(path, in_use)))
            database = stack.enter_context(closing(open_database(path, self.config)))
            self._keystone: Keystone | None = None
            self._keys: dict[bytes, Secret] = {}
            self._upgrade(database)
            self.store, meta = self._open_store(database)
            self.deployment = meta.deployment
            self._pointer, self._following = meta.keystone, threading.Lock()
            self._resources = stack.pop_all()

    def now(self) -> int:
        return int(self.clock.now())

    def unlock(self) -> None:
        """Get the keys that requests need now, so that none has to wait for the vault."""
        self.store.unlock()
        self._keystone = self._keystone or self.release_keystone()

    def release_keystone(self) -> Keystone:
        """This also proves that `vault` is the one that the store means."""
        pointer = self.follow_move()
        return Keystone.release(self.vault, check_key(self.path), pointer)

    def follow_move(self) -> bytes:
        """Take up the vault that the keys have moved to, if any. Return the keystone's pointer."""
        with self.store.reading() as records:
            pointer = records.decisions.meta().keystone
        if pointer == self._pointer:
            return pointer
        # A restore may have put the keystone into the same vault again.
        with self._following:
            in_use = with_vault_in_use(self.path, config.load(self.path))
            if in_use.kms != self.kms:
                vault = self._resources.enter_context(closing(open_vault(self.path, in_use)))
                self.kms, self.vault = in_use.kms, vault
        try:
            Keystone.release(self.vault, check_key(self.path), pointer)
        except KeyLost as error:
            raise KeyLost(
                "the keys seem to have moved to another vault, so give this node the ska.toml and "
                f"the kms file of the node that moved them; {error}"
            ) from None
        self._pointer = pointer
        return pointer

    def unwrap(self, items: Sequence[tuple[str, str, bytes]]) -> tuple[list[Secret], Secret]:
        return self._across_a_move(lambda vault: vault.unwrap(items))

    def release(self, handle: str, protected: bytes) -> Secret:
        return self._across_a_move(lambda vault: vault.release(handle, protected))

    def key(self, label: bytes) -> Secret:
        """Return one of the keys that come from the keystone."""
        if label not in self._keys:
            self._keystone = self._keystone or self.release_keystone()
            self._keys[label] = self._keystone.key(label)
        return self._keys[label]

    @cached_property
    def cas(self) -> list[CertificateAuthority]:
        """The oldest first. Later ones come from the keystone, so every node has the same."""
        first = open_ca(self.path)
        listed = [
            first.derive(first.name, self.key(labels.CA_KEY + number(each))) if each > 1 else first
            for each in sorted(set(self.config.ca_generations))
        ]
        # `ska serve` ends this file with the CA that it last gave out certificates from.
        served = b"".join((self.path / CA).read_bytes().split())
        if not any(served.endswith(b"".join(each.certificate.split())) for each in listed):
            raise ConfigError(
                "ca_generations leaves out the CA that devices now hold, which would shut them "
                "out; keep the highest number that it had, and serve with that and the next "
                f"before you drop it. If other nodes have done so, copy {CA} and {PROBE} from one"
            )
        return listed

    @cached_property
    def route(self) -> Route:
        from ska.common.pki import read_proxy_ca

        proxy_ca, named = b"", self.config.proxy_ca
        if named:
            is_file = named.encode() != SYSTEM_CAS
            proxy_ca = read_proxy_ca(self.path / os.path.expanduser(named) if is_file else named)
        return Route(self.config.urls, b"".join(each.certificate for each in self.cas), proxy_ca)

    def client_credential(self) -> Secret:
        """It names no device, as whoever ends TLS may ask to see it."""
        return self.cas[-1].credential("SKA device")

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _across_a_move[T](self, use: Callable[[Vault], T]) -> T:
        vault = self.vault
        try:
            return use(vault)
        except VaultUnavailable:
            # The old vault may have lost the keys, or be gone altogether.
            self.follow_move()
            if self.vault is vault:
                raise
        return use(self.vault)

    def _upgrade(self, database: Database) -> None:
        # In this order, as another process may migrate and mark in between.
        was_tagged, heading = keystone.has_note(self.path), read_heading(self.path, database)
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

        check_deployment(self.path, heading.deployment)
        made = Keystone.make(self.vault, check_key(self.path))
        if not migrations.migrate(database, made.note.row_key, made.pointer, trusted=True):
            self.vault.destroy(made.handle)

    def _open_store(self, database: Database) -> tuple[Store, MetaRow]:
        if note := keystone.read_note(self.path):
            store = Store(database, note.row_key, self)
            with suppress(DamagedRecord), store.reading() as records:
                return store, records.decisions.meta()
        # This node is new to the store, or the store is not sound.
        if heading := schema.unverified_heading(database):
            check_deployment(self.path, heading.deployment)
        pointer = schema.unverified_keystone(database)
        note = Keystone.release(self.vault, check_key(self.path), pointer).note
        store = Store(database, note.row_key, self)
        with store.reading() as records:
            meta = records.decisions.meta()
        keystone.write_note(self.path, note)
        return store, meta


def with_vault_in_use(path: Path, settings: Config) -> Config:
    """A move between vaults changes the store before it changes `ska.toml`."""
    if (move := pending.read(path)) and read_pointer(path, settings) == move.pointer:
        return structs.replace(settings, kms=move.target.kms)
    return settings


def read_pointer(path: Path, settings: Config) -> object:
    """Return the store's pointer to the keystone, unverified, or None if it cannot be read."""
    with suppress(SkaError), closing(open_database(path, settings)) as database:
        return schema.unverified_keystone(database)
    return None


def open_vault(path: Path, settings: Config) -> Vault:
    """Open the vault, and refuse any configured scheme that it cannot serve."""
    opened = kinds.open_vault(path, settings.kms)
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


def open_ca(path: Path) -> CertificateAuthority:
    from ska.common.pki import CertificateAuthority

    try:
        return CertificateAuthority.load(
            Secret((path / CA_KEY).read_bytes()), (path / CA).read_bytes()
        )
    except OSError, ValueError, TypeError:
        raise StorageError(
            f"cannot load {CA} and {CA_KEY} from {path}; restore them from the directory's backup"
        ) from None


def read_deployment(path: Path) -> bytes:
    """The store may be gone, but the name of the CA also holds the deployment's id."""
    try:
        return bytes.fromhex(open_ca(path).name.removeprefix("SKA "))
    except ValueError:
        raise StorageError(
            f"{path / CA} is not the CA that `ska init` made; put that one back"
        ) from None


def read_heading(path: Path, database: Database) -> schema.Heading | None:
    """Return None if the store's first record is lost, or known to be damaged."""
    note = keystone.read_note(path)
    if note and has_changed_heading(database, note.row_key, lambda: read_deployment(path)):
        return None
    return schema.unverified_heading(database)


def check_deployment(path: Path, of_store: bytes) -> None:
    if read_deployment(path) != of_store:
        raise StorageError(
            "the store belongs to another key server; check `database` in ska.toml, "
            f"or move the folder {sqlite.FOLDER} away"
        )


def check_key(path: Path, context: bytes = b"keystone") -> Secret:
    """Return a key that every node has, with which to check a pointer into the vault."""
    try:
        pem = (path / CA_KEY).read_bytes()
    except OSError as error:
        raise files.failure("read", path / CA_KEY, error) from None
    # Line ends may change when the file is copied.
    return combine(labels.BACKUP, context, Secret(b"".join(pem.split())))
