"""A home of 0.1 is migrated whole, wherever `kill -9` falls and whatever it had left undone."""

import itertools
import json
import shutil
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from ska import Device
from ska.errors import KeyUnavailable, StorageError
from ska.server import Server
from ska.server.service.answers import Service
from tests.core.support import contents, document, flipped, killed
from tests.harness import Clock
from tests.harness.deployment import Wire

STORED = Path(__file__).parents[1] / "formats/v1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def then():
    clock = Clock()
    clock.skew = EXPECTED["time"] - time.time()
    return clock


def open_then(home, **options):
    return Device.open(home, clock=then(), **options)


def problems(home):
    try:
        return open_then(home).status().problems
    except StorageError as error:
        return [str(error)]


def leave_journal(state):
    """As 0.1 left a change to three files, having replaced none."""
    names = "device.json", "alice.links", "alice.pin"
    changes = {name: json.loads((state / name).read_text()) for name in names}
    (state / "journal").write_text(json.dumps(changes))
    (state / "device.json").write_text(json.dumps(changes["device.json"] | {"pending": None}))
    (state / "alice.links").unlink()
    (state / "alice.pin").unlink()


@pytest.mark.parametrize("journal", [False, True])
def test_kill_at_any_point_of_a_migration_loses_nothing(tmp_path, journal):
    before = json.loads((STORED / "bob/state/device.json").read_text())
    for step in itertools.count():
        home = shutil.copytree(STORED / "bob", tmp_path / str(step))
        if journal:
            leave_journal(home / "state")
        died = killed(step, partial(open_then, home))
        bob = open_then(home)
        status = bob.status()
        assert (status.problems, status.calls) == ([], before["chain"][0])
        assert status.pending_call == before["pending"]["operation"]
        for path, whole in contents(home).items():
            path.write_bytes(flipped(whole, whole.index(document(path)) + 200))
            [problem] = problems(home)
            assert f"{path.name} is damaged" in problem
            path.write_bytes(whole)
        key_id, key = EXPECTED["held"]
        assert bob.collect("alice", key_id).reveal().hex() == key
        with pytest.raises(KeyUnavailable, match="already collected"):
            bob.collect("alice", EXPECTED["taken"][0])
        with Server.open(shutil.copytree(STORED / "server", home / "s"), clock=then()) as server:
            bob = open_then(
                home, transport=Wire(SimpleNamespace(service=Service(server.directory)))
            )
            bob.rekey()
            key = bob.session()
            assert server.collect("bob", key.id).reveal() == key.reveal()
        if not died:
            break
    assert step > 8


@pytest.mark.parametrize("member", ["kem_keys", "signature_keys"])
@pytest.mark.parametrize("position", [0, 1])
def test_a_key_that_was_changed_before_the_migration_is_not_blessed(tmp_path, member, position):
    home = shutil.copytree(STORED / "bob", tmp_path / "home")
    path = home / "state/device.json"
    key = json.loads(path.read_text())[member][position]
    path.write_text(path.read_text().replace(key, key[:8] + key[8:16].swapcase() + key[16:]))
    before = contents(home)
    with pytest.raises(StorageError, match=r"device\.json is damaged"):
        open_then(home)
    assert contents(home) == before


@pytest.mark.parametrize("content", ["", "{}"])
def test_a_peers_file_that_was_damaged_before_the_migration_is_named(tmp_path, content):
    home = shutil.copytree(STORED / "alice", tmp_path / "home")
    (home / "state/bob.links").write_text(content)
    alice = open_then(home)
    [problem] = alice.status().problems
    assert "bob.links is damaged" in problem
    assert alice.session().peer == "server"
