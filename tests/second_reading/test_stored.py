"""The files of tests/formats/v2, read by the specification alone."""

import json
from pathlib import Path
from uuid import UUID

import pytest

from . import grammar, protocol, stored, trust
from .notation import derive, digest, join, public, split, unseal

FOLDER = Path(__file__).absolute().parents[1] / "formats/v2"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.fixture(scope="module")
def server():
    return stored.Directory(FOLDER / "server")


@pytest.fixture(scope="module")
def devices(server):
    return {row["name"].partition("*")[0]: row for row in server.rows("devices")}


@pytest.fixture(scope="module")
def authority():
    return stored.document("authority file", (FOLDER / "authority.key").read_bytes().strip(), "", 1)


def expected(kind):
    key_id, key = EXPECTED[kind]
    return UUID(key_id), bytes.fromhex(key)


def test_the_store_has_the_specified_tables_and_columns(server):
    types = {"BIGINT": "u64", "INTEGER": "u64", "TEXT": "text", "BLOB": "bytes"}
    tables = server.query("SELECT name FROM sqlite_master WHERE type = 'table'")
    found = {
        table: [
            (types[kind], name, not (required or is_key))
            for _, name, kind, required, _, is_key in server.query(f"PRAGMA table_info({table})")
        ]
        for (table,) in tables
        if not table.startswith("sqlite_")
    }
    tag = [("bytes", "tag", False)]
    specified = stored.columns().items()
    assert found == {table: columns + tag * (table != "notices") for table, columns in specified}


def test_every_row_has_its_tag(server):
    counts = {at: len(list(server.rows(at))) for at in stored.columns().keys() - {"notices"}}
    assert {at for at, count in counts.items() if not count} <= {
        "rejoins",
        "reports",
        "claims",
        "readings",
    }


def test_the_vault_has_the_keys_that_the_store_names(server):
    [meta] = server.rows("ska_meta")
    assert meta["keystone"] == server.note["pointer"]
    assert server.note["row_key"] == derive(server.keystone, "ska/v2 row key")
    wrap_keys = list(server.rows("wrap_keys"))
    assert len(wrap_keys) == 2
    for row in wrap_keys:
        assert public(row["kem"], server.release(row["handle"])) == row["public"]


@pytest.mark.parametrize("file", ["carol.invite", "spoke.token"])
def test_an_open_invite_matches_its_row(server, devices, file):
    invite, row = protocol.read_invite((FOLDER / file).read_bytes()), devices[file.split(".")[0]]
    mac_key = derive(invite.secret, "ska/v1 invite mac key")
    assert (row["status"], row["terms"]) == ("invited", join(*invite.terms))
    assert server.secrets("devices", row) == [invite.secret, mac_key, b"", b""]
    opened = unseal(derive(server.keystone, "ska/v2 pass key"), "ska/v2 pass", invite.pass_, b"")
    assert opened == join(row["id"], 0, protocol.door_key(mac_key))
    if invite.prefix:
        assert (row["name"], row["uses"]) == (f"spoke*{row['id'][:6].hex()}", 2)


def test_the_authoritys_key_has_signed_the_stored_cards(server, devices, authority):
    assert (authority["salt"], authority["taken_over"]) == (b"", b"")
    assert authority["charters"] == [row["signed"] for row in server.rows("charters")]
    [meta], [signed] = server.rows("ska_meta"), authority["charters"]
    charter = trust.first_charter(meta["deployment"], signed)
    assert charter.keys == [trust.signer(authority["key"])]
    warrants = {row["id"]: row["signed"] for row in server.rows("warrants")}
    assert all(at == digest("ska/v2 warrant", split(each)[0]) for at, each in warrants.items())
    identities = {row["device"]: row for row in server.rows("identities")}
    for row in (devices["alice"], devices["bob"]):
        keys, chain = identities[row["id"]], [warrants[at] for at in split(row["warrants"])]
        assert protocol.fingerprint(keys["identity"]) == row["fingerprint"]
        assert not trust.check_card(
            charter, row["name"], row["fingerprint"], chain, keys["attestation"]
        )


def test_the_servers_link_gives_the_stored_key(server, devices):
    [row] = (
        row
        for row in server.rows("links")
        if (row["issuer"], row["collector"]) == (devices["alice"]["id"], b"")
    )
    [nodes], (key_id, key) = server.secrets("links", row), expected("server")
    assert stored.session_key(nodes, key_id) == key


def test_the_backup_holds_the_store(server):
    summary, saved = server.backup((FOLDER / "store.backup").read_bytes())
    [meta], [storage_key] = server.rows("ska_meta"), server.rows("storage_keys")
    for row, shared in ((meta, ["deployment", "request_limit"]), (storage_key, ["generation"])):
        assert all(summary[at] == row[at] for at in shared)
    assert summary["KEMs joined by spaces"] == "ML-KEM-768 X25519"
    kinds = [kind for row in grammar.table("formats", "Kind") for kind in row[0].split("`, `")]
    assert [*saved, "end"] == kinds
    keystone = {"secret": server.keystone, "pointer": meta["keystone"], "epoch": meta["epoch"]}
    assert saved["keystone"] == [keystone]

    def same(rows):
        return {tuple(row.items()) for row in rows}

    for table in ("decisions", "charters", "warrants", "rules"):
        assert same(saved[table]) == same(server.rows(table))
    identities = {row.pop("device"): row.values() for row in server.rows("identities")}
    names = "identity", "signed_prekey", "attestation"
    assert same(saved["devices"]) == same(
        row
        | {"generation": 0, "secrets": join(*server.secrets("devices", row))}
        | dict(zip(names, identities.get(row["id"], [None] * 3), strict=True))
        for row in server.rows("devices")
    )
    assert saved["events"] == [
        {at: value for at, value in row.items() if at not in ("id", "hour")}
        for row in server.rows("audit")
    ]
