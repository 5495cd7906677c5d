"""The store's tables, for both databases. Times are Unix seconds.

Each `secrets` column is sealed under the storage key of its row's `generation`.
"""

import re

from ska.errors import StorageError
from ska.server.database import Cursor, Database

FORMAT = 1

INVITED = "invited"
ACTIVE = "active"
SUSPENDED = "suspended"
REVOKED = "revoked"

_TABLES = """
CREATE TABLE ska_meta (
    format BIGINT NOT NULL,
    deployment {blob} NOT NULL,
    request_limit BIGINT NOT NULL
);
CREATE TABLE storage_keys (
    generation BIGINT PRIMARY KEY,
    handle TEXT NOT NULL,
    protected {blob} NOT NULL,
    retired BIGINT
);
CREATE TABLE wrap_keys (
    id {blob} PRIMARY KEY,
    kem TEXT NOT NULL,
    handle TEXT NOT NULL,
    retired BIGINT,
    public {blob} NOT NULL
);
CREATE UNIQUE INDEX wrap_keys_current ON wrap_keys (kem) WHERE retired IS NULL;
CREATE TABLE devices (
    id {blob} PRIMARY KEY,
    name TEXT NOT NULL,
    status TEXT NOT NULL,
    group_names TEXT NOT NULL,
    terms {blob} NOT NULL,
    invited BIGINT NOT NULL,
    invite_expires BIGINT NOT NULL,
    keyed BIGINT,
    seen BIGINT,
    counter BIGINT NOT NULL,
    generation BIGINT NOT NULL,
    secrets {blob} NOT NULL,
    fingerprint {blob} NOT NULL,
    request_digest {blob} NOT NULL,
    reply {blob} NOT NULL
);
CREATE UNIQUE INDEX devices_name ON devices (name) WHERE status <> 'revoked';
CREATE INDEX devices_invited ON devices (invite_expires) WHERE status = 'invited';
CREATE INDEX devices_suspended ON devices (name) WHERE status = 'suspended';
CREATE TABLE identities (
    device {blob} PRIMARY KEY,
    identity {blob} NOT NULL
);
CREATE TABLE links (
    issuer {blob} NOT NULL,
    collector {blob} NOT NULL,
    id BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    generation BIGINT NOT NULL,
    secrets {blob} NOT NULL,
    PRIMARY KEY (issuer, collector, id)
);
CREATE INDEX links_expiry ON links (expires);
CREATE TABLE audit (
    id {serial},
    at BIGINT NOT NULL,
    event TEXT NOT NULL,
    device TEXT NOT NULL,
    detail TEXT NOT NULL,
    hour BIGINT,
    times BIGINT NOT NULL
);
CREATE UNIQUE INDEX audit_repeats ON audit (device, event, hour) WHERE hour IS NOT NULL
"""
TABLES = tuple(re.findall(r"CREATE TABLE (\w+)", _TABLES))


def create(database: Database, cursor: Cursor, deployment: bytes) -> None:
    create_tables(database, cursor)
    cursor.execute("INSERT INTO ska_meta VALUES (?, ?, 0)", FORMAT, deployment)


def create_tables(database: Database, cursor: Cursor, *, missing_only: bool = False) -> None:
    for statement in _TABLES.format_map(database.types).split(";"):
        if missing_only:
            statement = re.sub("TABLE|INDEX", r"\g<0> IF NOT EXISTS", statement, count=1)
        cursor.execute(statement)


def exists(database: Database) -> bool:
    return database.has_table("ska_meta")


def check(database: Database) -> bytes:
    """Return the id of the deployment, having checked the format."""
    if not exists(database):
        raise StorageError("the store is empty; check `database` in ska.toml, or run `ska restore`")
    with database.reading() as cursor:
        formats = cursor.query("SELECT format FROM ska_meta")
        if len(formats) != 1:
            raise StorageError("the store is damaged; run `ska restore`")
        check_format(formats[0][0])
        [(deployment,)] = cursor.query("SELECT deployment FROM ska_meta")
    return bytes(deployment)


def check_format(found: object) -> None:
    if found != FORMAT:
        raise StorageError(f"the store has format {found} and this SKA reads {FORMAT}; update SKA")
