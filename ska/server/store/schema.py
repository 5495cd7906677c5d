"""The store's tables, for both databases. Times are Unix seconds.

`rows.py` says what the columns mean. A change here needs a step in `migrations.py`.
"""

import re
from typing import NamedTuple

from ska.errors import StorageError
from ska.server.store.database import Cursor, Database

FORMAT = 2

_TABLES = """
CREATE TABLE ska_meta (
    format BIGINT NOT NULL,
    deployment {blob} NOT NULL,
    request_limit BIGINT NOT NULL,
    keystone {blob} NOT NULL,
    era {blob} NOT NULL,
    decision {blob} NOT NULL,
    epoch BIGINT NOT NULL,
    halted BIGINT NOT NULL,
    dismissal {blob} NOT NULL,
    local_epoch BIGINT NOT NULL,
    distrusted BIGINT NOT NULL,
    tag {blob} NOT NULL
);
CREATE TABLE storage_keys (
    generation BIGINT PRIMARY KEY,
    handle TEXT NOT NULL,
    protected {blob} NOT NULL,
    retired BIGINT,
    tag {blob} NOT NULL
);
CREATE TABLE wrap_keys (
    id {blob} PRIMARY KEY,
    kem TEXT NOT NULL,
    handle TEXT NOT NULL,
    retired BIGINT,
    public {blob} NOT NULL,
    tag {blob} NOT NULL
);
CREATE UNIQUE INDEX wrap_keys_current ON wrap_keys (kem) WHERE retired IS NULL;
CREATE TABLE devices (
    id {blob} PRIMARY KEY,
    name {name} NOT NULL,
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
    last_request {blob} NOT NULL,
    last_reply {blob} NOT NULL,
    prekey BIGINT NOT NULL,
    floor BIGINT NOT NULL,
    era {blob} NOT NULL,
    walk {blob} NOT NULL,
    version TEXT NOT NULL,
    synced BIGINT,
    wall_clock BIGINT,
    ended BIGINT,
    role TEXT NOT NULL,
    prefix TEXT NOT NULL,
    standby BIGINT NOT NULL,
    uses BIGINT,
    silence BIGINT,
    inviter {blob} NOT NULL,
    warrants {blob} NOT NULL,
    signing {blob} NOT NULL,
    tag {blob} NOT NULL
);
CREATE UNIQUE INDEX devices_name ON devices (name, standby) WHERE status <> 'revoked';
CREATE INDEX devices_order ON devices (name, invited);
CREATE INDEX devices_tokens ON devices (name) WHERE uses IS NOT NULL;
CREATE INDEX devices_admins ON devices (name) WHERE role = 'admin';
CREATE INDEX devices_inviter ON devices (inviter) WHERE status = 'invited';
CREATE INDEX devices_silent ON devices (name) WHERE silence IS NOT NULL;
CREATE INDEX devices_invited ON devices (invite_expires) WHERE status = 'invited';
CREATE INDEX devices_suspended ON devices (name) WHERE status = 'suspended';
CREATE INDEX devices_revoked ON devices (ended) WHERE status = 'revoked';
CREATE TABLE identities (
    device {blob} PRIMARY KEY,
    identity {blob} NOT NULL,
    prekey {blob} NOT NULL,
    attestation {blob} NOT NULL,
    tag {blob} NOT NULL
);
CREATE TABLE links (
    issuer {blob} NOT NULL,
    collector {blob} NOT NULL,
    id BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    generation BIGINT NOT NULL,
    secrets {blob} NOT NULL,
    fetched BIGINT NOT NULL,
    prekey BIGINT NOT NULL,
    tag {blob} NOT NULL,
    PRIMARY KEY (issuer, collector, id)
);
CREATE INDEX links_expiry ON links (expires);
CREATE INDEX links_collector ON links (collector, fetched, prekey);
CREATE TABLE decisions (
    id {blob} PRIMARY KEY,
    at BIGINT NOT NULL,
    kind TEXT NOT NULL,
    device {blob} NOT NULL,
    name TEXT NOT NULL,
    fingerprint {blob} NOT NULL,
    tag {blob} NOT NULL
);
CREATE INDEX decisions_device ON decisions (device) WHERE kind = 'revocation';
CREATE INDEX decisions_name ON decisions (name) WHERE kind = 'revocation';
CREATE TABLE rejoins (
    device {blob} NOT NULL,
    request {blob} NOT NULL,
    name {name} NOT NULL,
    asked BIGINT NOT NULL,
    terms {blob} NOT NULL,
    group_names TEXT NOT NULL,
    ticket_prekey BIGINT NOT NULL,
    prekey BIGINT NOT NULL,
    floor BIGINT NOT NULL,
    identity {blob} NOT NULL,
    signed_prekey {blob} NOT NULL,
    reply {blob} NOT NULL,
    role TEXT NOT NULL,
    prefix TEXT NOT NULL,
    silence BIGINT,
    signing {blob} NOT NULL,
    card {blob} NOT NULL,
    generation BIGINT NOT NULL,
    secrets {blob} NOT NULL,
    tag {blob} NOT NULL,
    PRIMARY KEY (device, request)
);
CREATE INDEX rejoins_name ON rejoins (name);
CREATE TABLE charters (
    number BIGINT PRIMARY KEY,
    signed {blob} NOT NULL,
    tag {blob} NOT NULL
);
CREATE TABLE warrants (
    id {blob} PRIMARY KEY,
    signer {blob} NOT NULL,
    device {blob} NOT NULL,
    signed {blob} NOT NULL,
    tag {blob} NOT NULL
);
CREATE TABLE rules (
    one TEXT NOT NULL,
    other TEXT NOT NULL,
    allowed BIGINT NOT NULL,
    lifetime BIGINT NOT NULL,
    revision BIGINT NOT NULL,
    tag {blob} NOT NULL,
    PRIMARY KEY (one, other)
);
CREATE TABLE notices (
    id {serial},
    device {blob} NOT NULL,
    peer TEXT NOT NULL
);
CREATE INDEX notices_device ON notices (device, peer);
CREATE TABLE reports (
    device {blob} NOT NULL,
    peer TEXT NOT NULL,
    at BIGINT NOT NULL,
    outputs {blob} NOT NULL,
    tag {blob} NOT NULL,
    PRIMARY KEY (device, peer)
);
CREATE TABLE claims (
    subject {blob} PRIMARY KEY,
    device {blob} NOT NULL,
    signed {blob} NOT NULL,
    tag {blob} NOT NULL
);
CREATE INDEX claims_device ON claims (device);
CREATE TABLE readings (
    id BIGINT PRIMARY KEY,
    readings {blob} NOT NULL,
    tag {blob} NOT NULL
);
CREATE TABLE audit (
    id {serial},
    at BIGINT NOT NULL,
    event TEXT NOT NULL,
    device TEXT NOT NULL,
    detail TEXT NOT NULL,
    hour BIGINT,
    times BIGINT NOT NULL,
    actor TEXT NOT NULL,
    origin TEXT NOT NULL,
    tag {blob} NOT NULL
);
CREATE UNIQUE INDEX audit_repeats ON audit (device, event, hour) WHERE hour IS NOT NULL
"""
INDEXES = tuple(re.findall(r"INDEX (\w+)", _TABLES))
TABLES = tuple(re.findall(r"CREATE TABLE (\w+)", _TABLES))


def create(database: Database, cursor: Cursor) -> None:
    """Make each table and index that is missing."""
    for statement in _TABLES.format_map(database.types).split(";"):
        cursor.execute(re.sub("TABLE|INDEX", r"\g<0> IF NOT EXISTS", statement, count=1))


def drop(database: Database) -> None:
    with database.writing() as cursor:
        for table in TABLES:
            cursor.execute(f"DROP TABLE IF EXISTS {table}")


def unverified_keystone(database: Database) -> object:
    """It is read before its row's tag can be checked, and has a check of its own."""
    if "keystone" not in database.columns("ska_meta"):
        return None
    with database.reading() as cursor:
        return next((row[0] for row in cursor.query("SELECT keystone FROM ska_meta")), None)


class Heading(NamedTuple):
    """What every format of the store begins with. No tag vouches for it yet."""

    format: int
    deployment: bytes


def unverified_heading(database: Database) -> Heading | None:
    """Return None for an empty database, or one that has lost this row."""
    if not database.columns("ska_meta"):
        return None
    with database.reading() as cursor:
        rows = cursor.query("SELECT format, deployment FROM ska_meta")
    if len(rows) != 1 or not isinstance(found := rows[0][0], int) or found < 1:
        return None
    if found > FORMAT:
        raise StorageError(f"the store has format {found} and this SKA reads {FORMAT}; update SKA")
    return Heading(*rows[0])
