"""Files that are changed in place, under power cuts that keep any part of what was not synced."""

import itertools
import os
import random
from pathlib import Path

import pytest

from ska.common.files import DRAFT
from ska.device.home import slots
from ska.device.home.folder import Home, links_change
from ska.errors import KeyUnavailable, StorageError
from ska.protocol import keyid
from tests.core.support import contents, flipped, state_of
from tests.core.test_crash_points import cut_short
from tests.core.thief import candidates, haul, yields
from tests.harness import agree

SECTOR, BLOCK = 512, 4096


def links_of(home, peer):
    with Home(home).files() as files:
        return files.links(peer)


def synced_images(path, action):
    """Return what the disk holds of `path` at first, and after each sync that `action` makes."""
    images, sync = [path.read_bytes()], os.fdatasync
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fdatasync", lambda fd: (sync(fd), images.append(path.read_bytes())))
        return action(), images


def cuts(before, after, rng):
    """Any of the sectors in flight may arrive, and any one block in flight may be ruined."""
    places = range(0, len(after), SECTOR)
    dirty = [at for at in places if before[at : at + SECTOR] != after[at : at + SECTOR]]
    for _ in range(60):
        image = bytearray(before)
        for at in rng.sample(dirty, rng.randint(0, len(dirty))):
            image[at : at + SECTOR] = after[at : at + SECTOR]
        if rng.random() < 0.5:
            at = rng.choice(dirty) // BLOCK * BLOCK
            image[at : at + BLOCK] = rng.randbytes(BLOCK)
        yield bytes(image)


@pytest.mark.parametrize(("count", "syncs"), [(1, 1), (5000, 2)])
def test_p2_p6_a_power_cut_leaves_the_old_state_or_the_new_and_then_only_one(pair, count, syncs):
    alice, bob = pair
    agree(alice, bob)
    path, old = Path(alice.home, "state/bob.links"), links_of(alice.home, "bob")
    keys, images = synced_images(path, lambda: alice.sessions("bob", count))
    new, found = links_of(alice.home, "bob"), []
    assert len(images) == syncs + 1
    for before, after in itertools.pairwise(images):
        for image in cuts(before, after, random.Random(count)):
            path.write_bytes(image)
            found.append(links_of(alice.home, "bob"))
            assert path.read_bytes() == slots.newest(image).image(at_rest=True)
    assert old in found
    assert new in found
    assert all(each in (old, new) for each in found)

    path.write_bytes(images[0])
    assert yields(candidates(haul(alice.home)), keys[0])
    path.write_bytes(images[-1])
    assert not yields(candidates(haul(alice.home)), keys[0])
    assert links_of(alice.home, "bob") == new


def test_p2_a_head_whose_write_was_lost_does_not_bring_a_key_back(pair):
    alice, bob = pair
    agree(alice, bob)
    path, key = Path(bob.home, "state/alice.links"), alice.session("bob")
    _, (old, new) = synced_images(path, lambda: bob.collect("alice", key.id))
    for mixed in (old[:BLOCK] + new[BLOCK:], new[:BLOCK] + old[BLOCK:]):
        path.write_bytes(mixed)
        with pytest.raises(KeyUnavailable, match="already collected"):
            bob.collect("alice", key.id)
    path.write_bytes(flipped(flipped(new, 100), BLOCK + 100))
    with pytest.raises(StorageError, match="is damaged"):
        bob.collect("alice", key.id)


@pytest.mark.parametrize("step", range(5))
def test_p2_a_process_that_remembers_a_file_notices_a_write_that_was_cut_short(site, pair, step):
    alice, bob = pair
    first, path = agree(alice, bob), Path(alice.home, "state/bob.links")
    other = site.open(alice.home)
    assert cut_short(step, lambda: other.sessions("bob", 5000), ["pwrite"])
    # The second write completes the new body.
    assert keyid.parse(agree(alice, bob).id).leaf - keyid.parse(first.id).leaf == (
        1 if step < 2 else 5001
    )
    assert path.read_bytes() == slots.newest(path.read_bytes()).image(at_rest=True)


def test_keys_in_any_order_and_both_directions_are_stored_as_they_were_left(site, pair):
    alice, bob = pair
    rng, waiting = random.Random(0), []
    for _ in range(150):
        agree(bob, alice)
        waiting += alice.sessions("bob", rng.choice([1, 1, 1, 3, 40]))
        key = waiting.pop(rng.choice([0, -1, rng.randrange(len(waiting))]))
        assert bob.collect("alice", key.id).reveal() == key.reveal()
        with bob._home.files() as files:
            remembered = files.links("alice")
        assert links_of(bob.home, "alice") == remembered
    collected = site.open(bob.home).collect_many("alice", [key.id for key in waiting])
    assert [key.reveal() for key in collected] == [key.reveal() for key in waiting]


def test_a_file_grows_with_skipped_keys_and_shrinks_when_they_are_collected(pair):
    alice, bob = pair
    path, keys = Path(bob.home, "state/alice.links"), alice.sessions("bob", 6000)
    bob.collect_many("alice", [key.id for key in keys[1::2]])
    assert path.stat().st_size > 200_000
    assert len(bob.collect_many("alice", [key.id for key in keys[::2]])) == 3000
    assert path.stat().st_size == 4 * BLOCK


def test_p2_a_new_file_whose_name_may_not_be_on_disk_is_synced_before_a_key(pair, monkeypatch):
    alice, bob = pair
    agree(alice, bob)
    links, synced = links_of(alice.home, "bob"), []
    Path(alice.home, "state/bob.links").unlink()

    def write():
        with Home(alice.home).files() as files:
            files.save(links_change("bob", links))

    # The draft is renamed, and the process dies before it marks the file.
    assert cut_short(0, write, ["pwrite"])
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    alice.session("bob")
    assert synced == [f"{alice.home}/state"]


def test_p6_a_draft_that_a_crash_left_goes_before_the_next_key(pair):
    alice, bob = pair
    agree(alice, bob)
    keys = alice.sessions("bob", 300)
    # So many gaps need a larger file, whose draft is written and not renamed.
    ids = [key.id for key in keys[1::2]]
    assert cut_short(0, lambda: bob.collect_many("alice", ids), ["replace"])
    assert Path(bob.home, "state", DRAFT).exists()
    assert yields(candidates(haul(bob.home)), keys[0])
    bob.collect("alice", keys[0].id)
    assert not yields(candidates(haul(bob.home)), keys[0])


def test_reading_a_home_at_rest_changes_nothing(site, pair):
    agree(*pair)
    before = contents(pair[0].home)
    assert site.open(pair[0].home).status().calls == state_of(pair[0].home).chain.counter
    assert contents(pair[0].home) == before
