"""The second reading with `ska serve` and the `ska` command."""

import base64
import copy
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from uuid import UUID

import pytest

from .device import Device
from .notation import Failure

SKA = Path(sys.executable).with_name("ska")


class Site:
    def __init__(self, folder):
        self.folder = folder

    def ska(self, *words):
        env = os.environ | {"XDG_DATA_HOME": str(self.folder), "SKA_DIR": "server"}
        done = subprocess.run(
            [SKA, *words, "--json"], cwd=self.folder, env=env, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def invite(self, name, *options):
        self.ska("invite", name, "-o", f"{name}.invite", *options)
        return (self.folder / f"{name}.invite").read_bytes()

    def enrol(self, name, *options):
        self.invite(name, *options)
        self.ska("enroll", f"{name}.invite", "--home", name, "--wait")

    def agree(self, ours, theirs):
        own = ours.terms.name
        key_id, key = ours.issue(theirs)
        collected = self.ska("session", "--home", theirs, "--peer", own, "--id", str(key_id))
        assert base64.b64decode(collected["key"]) == key
        issued = self.ska("session", "--home", theirs, "--peer", own)
        assert ours.collect(theirs, UUID(issued["key_id"])) == base64.b64decode(issued["key"])

    def agree_with_server(self, ours):
        key_id, key = ours.issue("server")
        collected = self.ska(
            "session", "--dir", "server", "--peer", ours.terms.name, "--id", str(key_id)
        )
        assert base64.b64decode(collected["key"]) == key


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    site.ska("init", "--url", f"https://127.0.0.1:{port}")
    with subprocess.Popen([SKA, "serve", "--dir", "server"], cwd=site.folder) as server:
        try:
            site.enrol("bob")
            yield site
        finally:
            server.terminate()


def test_it_agrees_keys_with_a_device_and_the_server_before_and_after_a_rekey(site):
    alice = Device(site.invite("alice"))
    alice.sync("server", "bob")
    site.agree(alice, "bob")
    site.agree_with_server(alice)
    alice.renew()
    site.agree_with_server(alice)
    site.ska("rotate")
    alice.rekey()
    site.ska("rekey", "--home", "bob")
    alice.sync()
    assert alice.peers["bob"].outgoing is None
    assert 0 not in alice.prekeys
    site.agree(alice, "bob")
    site.agree_with_server(alice)


def test_a_token_a_watch_and_a_new_charter(site):
    site.ska("token", "gw", "--uses", "1", "-o", "token")
    ours = Device((site.folder / "token").read_bytes(), "gw1")
    ours.sync()
    site.ska("session", "--home", "bob", "--peer", "gw1")
    assert ours.send(b"") == "changed"
    site.ska("authority", "replace")
    ours.sync()
    assert ours.charter.number > 1
    assert len(ours.peers["bob"].incoming) == 1
    site.agree(ours, "bob")


def test_a_stale_home_rejoins(site):
    ours = Device(site.invite("carol"))
    site.agree(ours, "bob")
    copy.deepcopy(ours).sync()
    with pytest.raises(Failure, match="stale"):
        ours.sync()
    code, finish = ours.apply_to_rejoin()
    with pytest.raises(Failure, match="waiting"):
        finish()
    site.ska("confirm", f"carol/{code}")
    finish()
    ours.sync()
    site.ska("sync", "--home", "bob")
    site.agree(ours, "bob")
    site.agree_with_server(ours)


def test_a_peer_is_replaced_and_revoked(site):
    ours = Device(site.invite("dave"))
    site.enrol("erin")
    site.agree(ours, "erin")
    (site.folder / "erin").rename(site.folder / "old")
    (site.folder / "erin.invite").unlink(missing_ok=True)
    site.enrol("erin", "--replace")
    ours.sync()
    site.agree(ours, "erin")
    site.ska("revoke", "erin")
    ours.sync()
    with pytest.raises(Failure, match="peer revoked"):
        ours.issue("erin")
