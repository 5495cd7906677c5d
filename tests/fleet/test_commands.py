"""The fleet's commands as an operator types them, against a real `ska serve`."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from ska import Device
from ska.errors import Refused
from tests.harness.commands import SKA, refused, ska, ska_json
from tests.harness.services import wait_for


@pytest.fixture
def live(deploy):
    site = deploy(nodes=1)
    invite, site.ops = site.invite("ops", role="admin"), site.scratch / "ops"
    # The server is still starting.
    waiting = subprocess.Popen([*SKA, "enroll", invite, "--home", site.ops, "--wait"])
    site.start()
    assert waiting.wait(120) == 0
    return site


@pytest.mark.parametrize("way", ["--dir", "--as"])
def test_each_command_works_both_ways_and_a_rerun_changes_nothing(live, way):
    where = way, live.path if way == "--dir" else live.ops
    token, home = live.file(), live.file()
    made = ska_json(
        "token", "gw", "--uses", 2, "--expires", "1h", "--group", "a", "-o", token, *where
    )
    for words in (
        ("enroll", token, "--name", "gw1", "--home", home),
        ("group", "add", "b", "gw1", *where),
        ("group", "allow", "a", "b", *where),
        ("group", "lifetime", "a", "2h", *where),
        ("token", "--revoke", made["id"], *where),
        ("revoke", "gw1", *where),
    ):
        assert ska_json(*words)["changed"], words
        again = ska(*words)
        assert (again.returncode, "Nothing changed." in again.stdout) == (0, True), words
    assert [each["status"] for each in ska_json("token", *where)] == ["revoked"]
    assert ska_json("group", "list", *where)[0] == {
        "name": "a",
        "members": 0,
        "links_with": ["a", "b"],
        "link_lifetime": 7200,
    }
    assert [each["name"] for each in ska_json("devices", "--status", "revoked", *where)] == ["gw1"]
    assert ska_json("tunnels", *where) == ska_json("confirm", "--all", *where) == []
    [event] = ska_json("audit", "--last", 1, *where)
    assert (event["by"], event["origin"]) == ("ops", "127.0.0.1") or way == "--dir"
    assert event["origin"].startswith("shell on") or way == "--as"
    assert "is unknown" in refused("revoke", "nobody", *where)
    assert "revoked" in refused("sync", "--home", home)

    def logged():
        lines = map(json.loads, live.nodes[0].log.read_text().splitlines())
        return [line["event"] for line in lines if line["message"] == "audit"]

    wait_for(lambda: "revoked" in logged(), "the decision in the server's log")
    assert logged().count("groups allowed") == 1


def test_follow_prints_each_event_as_it_comes(live):
    argv = *SKA, "audit", "--follow", "--last", "1", "--json", "--as", live.ops
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as following:
        try:
            assert json.loads(following.stdout.readline())["event"] == "enrolled"
            live.invite("alice")
            assert json.loads(following.stdout.readline())["device"] == "alice"
        finally:
            following.kill()


def test_the_authoritys_key_can_be_moved_protected_and_replaced(live):
    key = live.server.authority.path.rename(live.file("key"))
    replace = "invite", "ops", "--replace", "--role", "admin", "-o", live.file(), "--as", live.ops
    assert "--authority" in refused(*replace)
    variables = {"SKA_AUTHORITY": str(key), "SKA_NEW_PASSPHRASE": "open sesame"}
    before = ska_json("authority", "protect", env=variables)
    assert "passphrase" in refused(*replace, env=variables, stdin=subprocess.DEVNULL)
    variables["SKA_PASSPHRASE"] = "open sesame"
    assert ska_json("authority", "replace", "--as", live.ops, env=variables) == before
    assert ska_json("status", "--home", live.ops)["authority"] == before["fingerprint"]
    assert ska_json("enroll", ska_json(*replace, env=variables)["file"], "--home", live.ops)[
        "changed"
    ]
    assert ska_json("authority", "sign", "--as", live.ops, env=variables)["signed"] == []


@pytest.mark.parametrize("kind", ["embedded-sqlite", "embedded-postgres"])
def test_a_crowd_gets_just_a_tokens_uses(deploy, kind):
    site = deploy(kind, nodes=1, workers=2).start()
    token = site.server.token("vm", site.file(), uses=8).file

    def enrol(number):
        try:
            return Device.enroll(token, site.scratch / f"vm{number}", name=f"vm{number}").name
        except Refused as refusal:
            return refusal.reason

    with ThreadPoolExecutor(12) as pool:
        outcomes = list(pool.map(enrol, range(12)))
    assert outcomes.count("used up") == 4
    assert [name for name, _ in site.statuses()] == sorted(set(outcomes) - {"used up"})
