"""The files of tests/formats/v2, read by the specification alone."""

import hashlib
import json
import ssl
from pathlib import Path
from uuid import UUID

import pytest

from . import grammar, links, protocol, stored, trust
from .notation import derive, digest, each, join, public, split, unseal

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


def read(path):
    return stored.home_file(FOLDER / path)


@pytest.mark.parametrize("name", ["alice", "bob", "dave"])
def test_a_home_matches_the_servers_record(server, devices, name):
    files = {at.name: read(at) for at in (FOLDER / name).glob("*/*") if at.suffix != ".pem"}
    state, row = files["device.json"], devices[name]
    assert all(state[at] == row[at] for at in ("name", "terms", "fingerprint"))
    counter, chain_key, mac_key = state["chain"].values()
    kept, _, kept_mac_key, _ = server.secrets("devices", row)
    assert (counter, mac_key) == (row["counter"], kept_mac_key)
    assert kept == (b"" if row["status"] == "revoked" else chain_key)

    tls = (FOLDER / name / "state/tls.pem").read_bytes()
    assert state["credential_check"] == hashlib.sha256(tls).hexdigest()
    scheme = protocol.read_terms(state["terms"]).scheme
    [prekey] = state["prekeys"]
    keys = each(public, scheme.kems, prekey["private keys"])
    signing = each(public, scheme.signatures, state["signature_keys"])
    assert (
        protocol.fingerprint([scheme.kems, scheme.signatures, keys, signing]) == row["fingerprint"]
    )
    charter = trust.read_charter(state["trust"]["encoded charter"])
    assert not trust.check_card(charter, name, row["fingerprint"], *files["own.card"].values())

    ticket_key, recovery = derive(server.keystone, "ska/v2 ticket key"), state["recovery"]
    ticket = unseal(ticket_key, "ska/v2 ticket", recovery["ticket"], b"")
    record = grammar.decode(grammar.parse("record", "recovery"), ticket)
    assert record["recovery secret"] == recovery["recovery secret"]
    own = state["trust"]["admin's signed warrant"]
    warrant_id = digest("ska/v2 warrant", split(own)[0]) if name == "bob" else None
    assert record["id of its admin's warrant"] == warrant_id


def test_a_saved_call_opens_under_its_chain():
    state = read("bob/state/device.json")
    saved, chain = state["pending"], state["chain"]
    head, body = protocol.open_message(chain["MAC key"], saved["message"])
    operation, _ = split(unseal(chain["chain key"], "ska/v1 request", body, head))
    assert operation.decode() == saved["operation"]


def test_a_held_link_gives_the_stored_key_and_not_the_taken_one():
    [link] = read("bob/state/alice.links")["incoming"]
    key_id, key = expected("held")
    assert stored.session_key(link["nodes"], key_id) == key
    assert stored.session_key(link["nodes"], expected("taken")[0]) is None
    issuers = read("alice/state/bob.links")["outgoing"]
    assert issuers["id"] == link["id"] == links.read_key_id(key_id)[0]
    assert stored.session_key(issuers["nodes"], key_id) is None


def test_a_waiting_offer_and_a_homes_prekey_give_the_stored_key(server):
    state, pin = read("alice/state/device.json"), read("alice/state/bob.pin")
    [row] = (row for row in server.rows("links") if not row["fetched"])
    span, link_key = links.collect_offer(
        *(protocol.read_terms(state["terms"]), state["fingerprint"]),
        {prekey["number"]: prekey["private keys"] for prekey in state["prekeys"]},
        *("bob", protocol.read_identity(pin["identity"]), row["id"]),
        *server.secrets("links", row),
    )
    key_id, key = expected("offered")
    assert links.Link(span, link_key).collect(key_id) == key


def test_a_consumers_file_is_named_after_its_certificate():
    certificate = ssl.PEM_cert_to_DER_cert((FOLDER / "router/cert.pem").read_text())
    file = f"alice/agent/{hashlib.sha256(certificate).hexdigest()}.router.consumer"
    assert read(file)["name"] == "router"
    assert (
        read("alice/agent/authority.json")["certificate"] == (FOLDER / "router/ca.pem").read_text()
    )
