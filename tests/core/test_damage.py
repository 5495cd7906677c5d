"""Damage to a home is seen and named, harms one peer at most, and has a remedy that works."""

import re
import shutil
from pathlib import Path

import pytest

from ska.errors import KeyUnavailable, StorageError
from tests.core.support import document, flipped
from tests.harness import agree
from tests.harness.commands import refused, ska, ska_json


def file_of(device, name):
    return Path(device.home, "state", name)


def problems(site, home):
    try:
        return site.open(home).status().problems
    except StorageError as error:
        return [str(error)]


def test_a_changed_character_in_any_file_is_named_or_mended(site, pair):
    alice, bob = pair
    agree(alice, bob)
    agree(bob, alice)
    paths = list(file_of(alice, "").iterdir())
    assert len(paths) >= 5
    for path in paths:
        whole, text = path.read_bytes(), document(path)
        start = whole.index(text)
        places = [*range(start, start + 64), *range(start + 64, start + len(text), 29)]
        for changed in [*(flipped(whole, at) for at in places), whole[:-1], b"", b"{}", b"[]"]:
            path.write_bytes(changed)
            [problem] = problems(site, alice.home)
            assert f"{path} is damaged; " in problem
        # The rest of a file with slots is zeros, and two heads that are the same.
        for at in {*range(0, 512, 17), *range(0, len(whole), 1021)}:
            if at not in range(start, start + len(text)) and text != whole:
                path.write_bytes(flipped(whole, at))
                assert problems(site, alice.home) == []
                assert path.read_bytes() == whole
        path.write_bytes(whole)
    assert problems(site, alice.home) == []
    agree(alice, bob)


def test_one_peers_file_does_not_pass_for_anothers(site, pair):
    alice, bob = pair
    agree(alice, bob)
    agree(alice, site.enrol("carol"))
    shutil.copy(file_of(alice, "bob.links"), file_of(alice, "carol.links"))
    with pytest.raises(StorageError, match=r"carol\.links is damaged"):
        alice.session("carol")


def test_a_changed_kem_key_is_not_taken_for_a_typo(live):
    alice, bob = live.enrol(), live.enrol()
    key, path = alice.session(bob.name), file_of(bob, "device.json")
    whole, home = path.read_bytes(), ("--home", bob.home)
    path.write_bytes(flipped(whole, re.search(rb'prekeys": \[\[0, \["', whole).end() + 5))
    collect = ("session", *home, "--peer", alice.name, "--id", key.id)
    for command in (("status", *home), collect):
        assert "device.json is damaged" in refused(*command)
    path.write_bytes(whole)
    assert ska_json(*collect)["key_id"] == key.id


def test_a_changed_certificate_is_not_taken_for_a_server_that_is_down(live):
    alice = live.enrol()
    path = file_of(alice, "tls.pem")
    whole = path.read_bytes()
    at = whole.rindex(b"-----END") - 20
    path.write_bytes(whole[:at] + whole[at : at + 8].swapcase() + whole[at + 8 :])
    assert "tls.pem is damaged" in refused("rekey", "--home", alice.home)
    assert ska("status", "--home", alice.home).returncode == 1
    path.write_bytes(whole)
    ska_json("rekey", "--home", alice.home)


def unreadable(path):
    """As a bad sector or a wrong owner would make it, but for root too."""
    path.unlink()
    path.symlink_to(path.parent)


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b""), unreadable])
@pytest.mark.parametrize("name", ["bob.links", "bob.pin"])
def test_one_peers_damaged_file_harms_no_other_and_the_remedy_works(site, pair, name, damage):
    alice, bob = pair
    carol = site.enrol("carol")
    taken = agree(bob, alice)
    for ends in ((alice, bob), (alice, carol), (carol, alice)):
        agree(*ends)
    damage(file_of(alice, name))

    alice.rekey()
    agree(alice, carol)
    agree(carol, alice)
    site.agree_with_server(alice)
    assert [bool(peer.problem) for peer in alice.peers()] == [True, False]
    with pytest.raises(StorageError, match="--repin bob FINGERPRINT"):
        alice.session("bob")

    alice.repin("bob", bob.status().fingerprint)
    bob.sync()
    assert alice.status().problems == []
    agree(alice, bob)
    agree(bob, alice)
    with pytest.raises(KeyUnavailable):
        alice.collect("bob", taken.id)


def test_a_lost_link_is_replaced_after_a_sync_at_both_ends(pair):
    alice, bob = pair
    agree(bob, alice)
    file_of(alice, "bob.links").unlink()
    with pytest.raises(KeyUnavailable, match="no live link"):
        agree(bob, alice)
    alice.sync(), bob.sync()
    agree(bob, alice)


def test_a_file_that_is_damaged_during_its_call_blocks_no_later_call(site, pair):
    alice, bob = pair

    def damaging(request):
        file_of(alice, "bob.links").write_bytes(b"")
        return site.wire.deliver(request)

    site.wire.carry = damaging
    with pytest.raises(StorageError, match=r"bob\.links is damaged"):
        alice.session(bob.name)
    assert alice.status().pending_call is None
    agree(alice, site.enrol("carol"))


def test_a_damaged_link_to_the_server_is_replaced_by_the_next_key(site, pair):
    file_of(pair[0], "server.links").write_bytes(b"")
    site.agree_with_server(pair[0])
    assert pair[0].status().problems == []


def test_a_damaged_card_is_replaced_by_the_next_sync(pair):
    path = file_of(pair[0], "own.card")
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    assert "run `ska sync`" in pair[0].status().problems[0]
    pair[0].sync()
    assert path.read_bytes() == whole
