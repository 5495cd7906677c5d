"""What a lying server, a retired key or a rogue admin can get signed or undone: P18."""

from contextlib import suppress

import pytest

from ska.common.operator import authority_file
from ska.errors import ConfigError, InputError, ProtocolError, Refused, SkaError
from ska.protocol import trust
from ska.protocol.admin import Role
from ska.protocol.labels import CHARTER
from ska.protocol.reasons import Reason
from ska.protocol.scheme import SCHEMES, Terms
from ska.protocol.structures import pack
from ska.protocol.trust import Power, Warrant
from ska.server import restore
from ska.server.admin import invites
from ska.server.service import peers
from ska.server.service.upkeep import Upkeep
from ska.server.store.cards import Cards
from tests.fleet.support import HOUR, back_up, keep_up
from tests.fleet.test_authority import card_of
from tests.harness import agree


def plant_warrant(site, key):
    """Return a function that says whether the authority has since signed the forgery."""
    warrant = Warrant(site.directory.deployment, Power.DEVICE, "bob", bytes(32))
    with site.directory.store.writing() as records:
        records.cards.put(forged := warrant.signed_by(key), b"unknown")
    sql = "SELECT signed FROM warrants WHERE id = ?"
    return lambda: site.query(sql, warrant.id) != [(forged,)]


def alter_drafts(monkeypatch, change):
    honest = invites.prepare

    def lying(*arguments):
        prepared = honest(*arguments)
        return prepared._replace(drafts=tuple(map(change, prepared.drafts)))

    monkeypatch.setattr(invites, "prepare", lying)


def test_p18_a_server_cannot_slip_its_key_into_the_authoritys_file(site, monkeypatch):
    rogue, path = authority_file.new_key(), site.server.authority.path
    before, file = path.read_bytes(), authority_file.load(path)
    junk = rogue.sign(CHARTER, pack(file.charter._replace(keys=(*file.charter.keys, rogue.public))))
    is_signed = plant_warrant(site, rogue)
    monkeypatch.setattr(Cards, "after", lambda *_: (*file.charters, junk))
    with suppress(ProtocolError):
        site.server.authority.adopt()
    assert not is_signed()
    assert path.read_bytes() == before


def test_p18_what_a_retired_key_signs_later_is_never_signed_again(site):
    stolen = site.server.authority.signer(())[1]
    site.server.authority.replace()
    is_signed = plant_warrant(site, stolen)
    site.server.authority.adopt(), site.server.authority.replace()
    assert not is_signed()


def test_cards_in_a_backup_from_before_a_new_key_are_signed_again(site, pair):
    saved = back_up(site)
    site.server.authority.replace()
    site.lose_store()
    restore.restore(site.path, saved)
    site.server.confirm()
    assert site.server.authority.adopt() == []
    agree(*pair)


def test_p18_a_server_cannot_have_a_replacement_given_an_admins_warrant(site, pair, monkeypatch):
    alter_drafts(monkeypatch, lambda draft: draft._replace(role=Role.ADMIN))
    with pytest.raises(InputError, match="--role admin"):
        site.server.invite("bob", file := site.file(), replace=True)
    assert not file.exists()


@pytest.mark.parametrize("name", ["classic", "hybrid", "strong"])
def test_p4_a_server_cannot_lower_the_scheme_of_an_admins_invite(site, monkeypatch, name):
    def lower(draft):
        terms = Terms.decode(draft.terms)
        weak = terms.scheme._replace(name=name, signatures=SCHEMES["classic"].signatures)
        return draft._replace(terms=terms._replace(scheme=weak).encode())

    operator = site.admin()
    alter_drafts(monkeypatch, lower)
    with pytest.raises(SkaError, match="scheme"):
        operator.invite("carol", site.file())


def test_a_server_cannot_have_an_admins_file_overwritten(site, monkeypatch):
    (file := site.file()).write_text("mine")
    alter_drafts(monkeypatch, lambda draft: draft._replace(file_is_useless=True))
    with pytest.raises(SkaError):
        site.server.invite("carol", file)
    assert file.read_text() == "mine"


def test_a_server_cannot_take_back_a_revocation_that_a_peer_has_heard(site, pair, monkeypatch):
    alice, bob = pair
    agree(alice, bob)
    honest = peers.find
    for verdict in (Reason.PEER_REVOKED, Reason.PEER_REPLACED):

        def refuse(*_, verdict=verdict):
            raise Refused(verdict)

        monkeypatch.setattr(peers, "find", refuse)
        alice.rekey()
    monkeypatch.setattr(peers, "find", honest)
    key = bob.session("alice")
    for attempt in (lambda: alice.session("bob"), lambda: alice.collect("bob", key.id)):
        with pytest.raises(Refused):
            attempt()


def test_an_inviter_cannot_spoil_the_cards_of_anothers_token(site, monkeypatch):
    hub, inviter = site.enrol("hub"), site.admin(role="inviter")
    spoke = site.use(site.server.token("gw", site.file(), uses=1).file, name="gw1")
    copied = trust.unverified_warrant(card_of(site, "gw1").warrants[0])
    monkeypatch.setattr(
        Warrant, "signed_by", lambda _, key, sign=Warrant.signed_by: sign(copied, key)
    )
    with pytest.raises(ConfigError, match="warrant"):
        inviter.token("gw", site.file(), uses=1)
    agree(hub, spoke)


def test_the_servers_own_outage_is_no_silence_of_its_devices(site):
    token = site.server.token("gw", site.file(), uses=2, silence=2 * HOUR).file
    spoke, gone = (site.use(token, name=name) for name in ("gw1", "gw2"))
    Upkeep(site.directory).run()
    site.time.advance(40 * HOUR)
    spoke.sync()
    keep_up(site, 3 * HOUR, spoke)
    with pytest.raises(Refused, match="silent"):
        gone.sync()
