"""Who someone is, against a server that lies: P18."""

import json

import pytest

from ska.common.operator import authority_file
from ska.errors import ConfigError, InputError, Refused, SkaError
from ska.protocol import trust
from ska.protocol.labels import ATTESTATION, CHARTER
from ska.protocol.reasons import Reason
from ska.protocol.structures import pack
from ska.protocol.trust import Attestation, Card, Charter, Power, Warrant
from ska.server import Server, restore
from ska.server.store.cards import Cards
from tests.fleet.support import back_up
from tests.harness import agree
from tests.harness.commands import refused, ska_json


def row_of(site, name):
    with site.directory.store.reading() as records:
        return records.devices.named(name)


def card_of(site, name):
    with site.directory.store.reading() as records:
        row = records.devices.named(name)
        return records.cards.card(row, records.devices.identity(row))


def pose(site, device, name):
    """The server has every key of its own, and puts one of its devices under another's name."""
    with site.directory.store.writing() as records:
        real, own = records.devices.named(name), records.devices.named(device.name)
        records.devices.rows.remove(real)
        terms = own.read_terms()._replace(name=name).encode()
        records.devices.rows.replace(own, own._replace(name=name, terms=terms))
    return own.fingerprint


def vouched(site, fingerprint, signer, power, name, above=(), replaces=()):
    voucher, deployment = authority_file.new_key(), site.directory.deployment
    warrant = Warrant(deployment, power, name, voucher.public, replaces).signed_by(signer)
    return Card(
        (*above, warrant),
        voucher.sign(ATTESTATION, pack(Attestation(deployment, "bob", fingerprint))),
    )


def admin_of(site, prefix):
    key, root = authority_file.new_key(), site.server.authority.signer(())[1]
    return key, (
        Warrant(site.directory.deployment, Power.ADMIN, prefix, key.public).signed_by(root),
    )


FORGERIES = {
    "none": lambda site, fingerprint, cards: None,
    "the real bob's": lambda site, fingerprint, cards: cards["bob"],
    "the impostor's own": lambda site, fingerprint, cards: cards["mallory"],
    "of another authority": lambda site, fingerprint, cards: vouched(
        site, fingerprint, authority_file.new_key(), Power.VOUCHER, "bob"
    ),
    "of a token for other names": lambda site, fingerprint, cards: vouched(
        site, fingerprint, site.server.authority.signer(())[1], Power.TOKEN, "gw"
    ),
    "of an admin for other names": lambda site, fingerprint, cards: vouched(
        site, fingerprint, (admin := admin_of(site, "gw"))[0], Power.VOUCHER, "bob", admin[1]
    ),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_p18_a_server_cannot_pose_as_a_device_at_first_contact(site, pair, monkeypatch, forgery):
    alice, _ = pair
    mallory = site.enrol("mallory")
    cards = {name: card_of(site, name) for name in ("bob", "mallory")}
    key = mallory.session("alice")
    card = FORGERIES[forgery](site, pose(site, mallory, "bob"), cards)
    monkeypatch.setattr(Cards, "card", lambda *_: card)
    for attempt in (lambda: alice.session("bob"), lambda: alice.collect("bob", key.id)):
        with pytest.raises(Refused) as refusal:
            attempt()
        assert refusal.value.reason is (Reason.CARD if card else Reason.UNSIGNED)
    assert alice.peers() == []


def test_p18_a_server_cannot_name_a_successor_to_the_authority(site, pair, monkeypatch):
    alice, _ = pair
    rogue, charter = authority_file.new_key(), site.server.authority.signer(())[0]
    fingerprint = pose(site, site.enrol("mallory"), "bob")
    later = (rogue.sign(CHARTER, pack(charter.successor([rogue.public]))),)
    monkeypatch.setattr(Cards, "after", lambda *_: later)
    monkeypatch.setattr(
        Cards, "card", lambda *_: vouched(site, fingerprint, rogue, Power.VOUCHER, "bob")
    )
    with pytest.raises(SkaError, match="has not signed"):
        alice.session("bob")


@pytest.mark.parametrize(
    "signer", ["token", "admin", "authority, naming no fingerprint", "authority"]
)
def test_p18_only_the_authority_itself_replaces_a_pin(site, pair, monkeypatch, signer):
    alice, bob = pair
    agree(alice, bob)
    old, root = (row_of(site, "bob").fingerprint,), site.server.authority.signer(())[1]
    new = pose(site, site.enrol("mallory"), "bob")
    key, above = admin_of(site, "")
    card = {
        "token": vouched(site, new, root, Power.TOKEN, "b", (), old),
        "admin": vouched(site, new, key, Power.VOUCHER, "bob", above, old),
        "authority, naming no fingerprint": vouched(site, new, root, Power.VOUCHER, "bob"),
        "authority": vouched(site, new, root, Power.VOUCHER, "bob", (), old),
    }[signer]
    monkeypatch.setattr(Cards, "card", lambda *_: card)
    monkeypatch.setattr(Cards, "replaced_by", lambda *_: old)
    alice.rekey()
    assert alice.peers()[0].fingerprint == (new if signer == "authority" else old[0]).hex()


def test_the_server_never_holds_a_key_that_signs(site, pair):
    path = site.server.authority.path
    assert not path.is_relative_to(site.path)
    assert path.stat().st_mode & 0o777 == 0o600
    path.rename(moved := site.file("moved"))
    site.configure()
    agree(*pair)
    with pytest.raises(ConfigError, match="--authority"):
        site.invite("carol")
    with Server.open(site.path, authority=moved) as server:
        agree(pair[0], site.use(server.invite("carol", site.file()).file))
    with pytest.raises(ConfigError, match="inside the server's directory"):
        Server.init(site.scratch / "other", site.urls, authority=site.scratch / "other/key")


@pytest.mark.parametrize("kind", ["embedded-sqlite", "embedded-postgres"])
def test_a_replacement_takes_over_when_it_enrols_and_peers_follow(deploy, kind):
    site = deploy(kind)
    alice, idle, bob = (site.enrol(name, groups=["vpn"]) for name in ("alice", "idle", "bob"))
    agree(alice, bob), agree(bob, idle)
    invite = site.invite("bob", replace=True, scheme="quantum")
    agree(bob, alice)
    new = site.use(invite)
    agree(new, alice), agree(alice, new)
    with pytest.raises(Refused, match="was replaced"):
        bob.sync()
    site.server.revoke("bob")
    alice.sync()
    assert alice.peers()[0].status == "revoked"
    newest = site.use(site.invite("bob", replace=True))
    agree(alice, newest), agree(newest, idle)
    assert newest.status().scheme == "quantum"


def test_a_replacement_in_the_same_home_keeps_pins_and_the_agents_folder(site, pair):
    alice, bob = pair
    agree(alice, bob), agree(bob, alice)
    (settings := site.scratch / bob.home / "agent").mkdir()
    (settings / "agent.toml").write_text("# mine")
    before, invite = bob.status().fingerprint, site.invite("bob", replace=True)
    site.wire.down = True
    with pytest.raises(SkaError, match="down"):
        site.use(invite, bob.home)
    site.wire.down = False
    agree(bob, alice)
    assert site.use(invite, bob.home).is_new
    assert not site.use(invite, bob.home).is_new
    assert bob.status().fingerprint != before
    assert [peer.name for peer in bob.peers()] == ["alice"]
    assert (settings / "agent.toml").read_text() == "# mine"
    agree(bob, alice), agree(alice, bob)


def test_a_passphrase_guards_the_key(site, monkeypatch):
    assert site.server.authority.protect("corre\u0301ct").protected
    seed = json.loads(site.server.authority.path.read_text())["key"]
    site.configure()
    for passphrase, words in ((None, "needs a passphrase"), ("wrong", "not the passphrase")):
        with (
            Server.open(site.path, passphrase=passphrase) as server,
            pytest.raises(InputError, match=words),
        ):
            server.invite("alice", site.file())
    monkeypatch.setenv("SKA_PASSPHRASE", "corr\u00e9ct")
    site.enrol("alice")
    assert not site.server.authority.protect(None).protected
    assert json.loads(site.server.authority.path.read_text())["key"] != seed


@pytest.mark.parametrize("from_afar", [False, True])
def test_a_second_key_can_replace_a_stolen_first_and_all_cards_stay_good(site, pair, from_afar):
    alice, bob = pair
    first, second = site.server.authority.path, site.file("second")
    fingerprint = site.server.authority.add(second).fingerprint
    operator = site.admin(authority=second)
    open_invite, by_admin = (
        site.invite("carol"),
        site.use(operator.invite("dave", site.file()).file),
    )
    with Server.open(site.path, authority=second) as local:
        after = (operator if from_afar else local).authority.replace()
    assert (after.fingerprint, after.keys) == (fingerprint, 1)
    with pytest.raises(ConfigError, match="has been replaced"):
        site.invite("eve")
    agree(alice, bob), agree(site.use(open_invite), by_admin)
    agree(site.use(operator.invite("fred", site.file()).file), alice)
    alice.sync()
    stolen = authority_file.load(first).unlock(None)
    with alice._home.files() as files:
        held = trust.unpack(Charter, files.state().trust.charter)
    assert stolen.public not in held.keys


@pytest.fixture
def upgraded(deploy):
    """A deployment as an upgrade leaves it: with no authority."""
    site = deploy()
    site.execute("DELETE FROM charters")
    site.server.authority.path.unlink()
    return site


def test_an_upgraded_deployment_adopts_an_authority(upgraded):
    site = upgraded
    alice, bob, late = site.enrol("alice"), site.enrol("bob"), site.invite("late")
    agree(alice, bob)
    with pytest.raises(ConfigError, match="ska authority adopt"):
        site.invite("bob", replace=True)
    assert [each.name for each in site.server.authority.adopt()] == ["alice", "bob"]
    fingerprint = site.server.authority.show().fingerprint
    alice.sync()
    assert alice.status()[4:6] == (fingerprint, False)
    late = site.use(late)
    with pytest.raises(Refused, match="ska authority sign"):
        alice.session("late")
    own = {"late": late.status().fingerprint}
    assert dict(site.server.authority.unsigned()) == own
    assert dict(site.server.authority.sign({"Late": own["late"].upper()})) == own
    assert site.server.authority.sign(own) == []
    agree(alice, late)
    new = site.use(site.invite("bob", replace=True))
    alice.sync()
    with pytest.raises(Refused, match="ska authority confirm"):
        alice.session("bob")
    with pytest.raises(Refused, match="another fingerprint"):
        alice.confirm_authority("0" * 64)
    assert alice.confirm_authority(fingerprint.upper())
    agree(alice, new)


def test_p18_once_adopted_the_authority_signs_nothing_on_the_servers_word(upgraded):
    site = upgraded
    alice, mallory, late = site.enrol("alice"), site.invite("mallory"), site.invite("late")
    site.server.authority.adopt()
    alice.sync()
    real, mallory = site.use(late).status().fingerprint, site.use(mallory)
    pose(site, mallory, "late")
    where = "--dir", site.path
    for action in ("adopt", "sign"):
        shown = ska_json("authority", action, *where)
        assert (shown["signed"], shown["unsigned"][0]["name"]) == ([], "late")
    for typed in (real, "", "no digits"):
        with pytest.raises(InputError, match="may be lying"):
            site.server.authority.sign({"late": typed})
    assert "may be lying" in refused("authority", "sign", f"late={real}", *where)
    with pytest.raises(Refused, match="no card"):
        alice.session("late")
    assert ska_json("authority", "sign", "--all", *where)["signed"] == shown["unsigned"]


def test_p18_an_authority_that_contradicts_a_pin_is_not_adopted(upgraded):
    site = upgraded
    alice, bob = site.enrol("alice"), site.enrol("bob")
    agree(alice, bob)
    pose(site, site.enrol("mallory"), "bob")
    site.server.authority.adopt()
    alice.sync()
    assert alice.status().authority is None
    assert "card for bob" in alice.status().problems[0]


def test_a_lost_store_gets_cards_roles_and_replacements_back_from_the_devices(site, pair):
    alice, bob = pair
    saved = back_up(site)
    operator, new = site.admin(), site.use(site.invite("bob", replace=True))
    site.lose_store()
    restore.restore(site.path, saved)
    for device in (site.open(operator._caller.home.path), new):
        with pytest.raises(Refused, match="waiting"):
            device.sync()
    site.server.confirm(["alice", "admin", "bob"])
    agree(alice, new)
    assert [each.status for each in operator.devices(prefix="bob")] == ["revoked", "active"]
    agree(site.use(operator.invite("carol", site.file()).file), alice)
    with pytest.raises(Refused, match="replaced"):
        bob.sync()
