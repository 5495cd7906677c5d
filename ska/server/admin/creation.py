"""`ska init`: making a server's directory.

`ska.toml` is written first under another name, and gets its own last. Until then nothing can have
used the directory, so a rerun clears what a killed run left.
"""

import os
import shutil
import tomllib
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from ska.common import files, settings
from ska.common.operator import authority_file
from ska.common.operator.authority import check_outside
from ska.common.pki import CertificateAuthority, read_proxy_ca
from ska.errors import ConfigError, SkaError, StorageError
from ska.protocol import exchange
from ska.protocol.route import SYSTEM_CAS
from ska.protocol.scheme import ID_BYTES
from ska.server import config, directory, keystone
from ska.server.admin.keys import NewKeys
from ska.server.config import Config
from ska.server.store import schema, sqlite
from ska.server.store.records import Store
from ska.server.store.rows import CharterRow, MetaRow
from ska.server.vault import embedded

_FILES = (directory.CA, directory.CA_KEY, directory.PROBE, keystone.FILE, embedded.FILE)


def create(
    path: Path,
    urls: Sequence[str],
    profile: str,
    allow_classic: bool,
    kms: Path | None,
    database_url: str | None,
    authority: files.StrPath | None,
    now: int,
    listen: str | None,
    proxy_ca: files.StrPath | None,
) -> None:
    if profile not in config.PROFILES:
        raise ConfigError(f"there is no profile {profile!r}; choose {' or '.join(config.PROFILES)}")
    if proxy_ca and read_proxy_ca(proxy_ca) != SYSTEM_CAS:
        proxy_ca = os.path.abspath(proxy_ca)
    cost, trusted = config.PROFILES[profile], str(proxy_ca or "")
    text = config.render(list(urls), cost, allow_classic, kms, database_url, listen, trusted)
    chosen = settings.convert(tomllib.loads(text), Config, path)
    folder = path / config.UNFINISHED
    draft = folder / config.FILE
    if not draft.exists():
        _check_unused(path)
    files.make_directory(path, folder)
    with files.Locked(folder):
        if draft.exists():
            _clear(path, authority)
        try:
            _check_unused(path)
            files.create(draft, text.encode())
            _fill(path, chosen, authority, now, use_rsa=profile == "paper")
            os.rename(draft, path / config.FILE)
        except BaseException:
            if draft.exists():
                _clear(path, authority)
            raise
        finally:
            with suppress(OSError):
                folder.rmdir()
    files.sync_directory(path)


def _check_unused(path: Path) -> None:
    for name in (config.FILE, *_FILES, sqlite.FOLDER):
        if os.path.lexists(path / name):
            raise StorageError(
                f"{path} already holds {name}; choose another --dir, as keys are never overwritten"
            )


def _fill(
    path: Path, chosen: Config, given: files.StrPath | None, now: int, *, use_rsa: bool
) -> None:
    deployment = os.urandom(ID_BYTES)
    authority = authority_file.found(authority_file.locate(given, deployment), deployment)
    check_outside(authority.path, path)
    ca = CertificateAuthority.create(f"SKA {deployment.hex()}", use_rsa=use_rsa)
    files.create(path / directory.CA_KEY, ca.key.reveal())
    files.create(path / directory.CA, ca.certificate)
    files.create(path / directory.PROBE, ca.credential("probe").reveal())
    authority.create()
    if not chosen.kms:
        embedded.EmbeddedVault(path).create()
    if not chosen.database:
        files.make_directory(path / sqlite.FOLDER)
        files.create(path / sqlite.FOLDER / sqlite.FILE, b"")
    with (
        closing(directory.open_vault(path, chosen)) as vault,
        closing(directory.open_database(path, chosen)) as database,
    ):
        scheme = chosen.scheme(None)
        made = keystone.Keystone.make(vault, directory.check_key(path))
        keystone.write_note(path, made.note)
        with Store(database, made.note.row_key, vault).exclusive() as records:
            # Others see the new tables only once they are committed.
            if database.columns("ska_meta"):
                raise StorageError(
                    "that database already holds a key server; choose an empty one, "
                    "or copy that server's directory to add a node"
                )
            limit = exchange.request_limit(scheme)
            records.decisions.put_meta(MetaRow(schema.FORMAT, deployment, limit, made.pointer))
            NewKeys.make(vault, scheme.wrap_kems).install(records, now)
            records.cards.charters.add(CharterRow(1, authority.charters[0]))
            records.audit.add(now, "initialised")
        database.flush()


def _clear(path: Path, given: files.StrPath | None) -> None:
    """The draft goes last, so that this too can be killed."""
    draft = path / config.UNFINISHED / config.FILE
    if (path / config.FILE).exists():
        _check_unused(path)
    # If the database is away, the next `ska init` on it says what it holds.
    with suppress(SkaError):
        if (drafted := settings.load(draft, Config)).database:
            with closing(directory.open_database(path, drafted)) as database:
                heading = schema.unverified_heading(database)
                if heading and heading.deployment == directory.read_deployment(path):
                    schema.drop(database)
    with suppress(SkaError):
        deployment = directory.read_deployment(path)
        authority_file.load(authority_file.locate(given, deployment), deployment).path.unlink()
    shutil.rmtree(path / sqlite.FOLDER, ignore_errors=True)
    for name in _FILES:
        (path / name).unlink(missing_ok=True)
    draft.unlink()
