"""Targets in the heads and tips of a home's files. `stored.homes` has their bodies."""

import hashlib
import json

from ska.device.home import slots
from ska.device.home.folder import Home
from tests.fuzz.lab import Case, Snapshot, away

_NAME = "bob.links"


def files(lab):
    alice, bob = lab.pair
    first, key_id = (key.id for key in bob.sessions("alice", 2))
    alice.collect("bob", first), alice.session("bob")
    snapshot = Snapshot(Home(alice.home).state)
    raw = snapshot.files[_NAME]
    version = slots.newest(raw)
    lab.answer = away

    def use(file):
        snapshot.restore({_NAME: file})
        device = lab.open(alice.home)
        json.dumps([device.status(), device.peers()], allow_nan=False)
        device.session("bob")
        return device.collect("bob", key_id).reveal()

    right = use(raw)

    def damaged(data):
        assert use(data) == right, "damage gave another key"

    def head(data):
        check = hashlib.sha256(version.digest + data).digest()[: slots._CHECK_BYTES]
        use(version._replace(head=(check + data).ljust(slots._BLOCK, b"\0")).image(at_rest=True))

    def tip(data):
        use(slots.Version.first(version.body, data[: slots.TIP_BYTES]).image(at_rest=True))

    fields = version.head[slots._CHECK_BYTES : slots._TIP_AT]
    return {
        "file": Case(damaged, [raw, version.image(at_rest=False)]),
        "head": Case(head, [fields + version.tip]),
        "tip": Case(tip, [version.tip]),
    }
