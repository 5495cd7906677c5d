"""A key in a file, the command that is told of it, and reloading, on loopback."""

import re
import shutil
import socket
import subprocess
from base64 import b64decode
from contextlib import ExitStack, suppress

import pytest

from ska.agent.outputs import report
from ska.agent.outputs.file import FileOutput
from ska.agent.outputs.output import ONLY, Key
from ska.agent.outputs.refresh import Timing
from ska.agent.outputs.settings import File, Peer
from ska.agent.throwaway import AgentProcess
from ska.common.addresses import free_port
from ska.errors import StorageError
from ska.protocol.crypto.secret import Secret
from tests.agent.network import random_key
from tests.agent.support import client, home_of, metric, wait_for
from tests.harness.commands import refused, ska
from tests.harness.machines import GUIDES


class End:
    def __init__(self, site, name):
        self.name, self.home, self.port = name, home_of(site, name), free_port()
        self.agent = AgentProcess(self.home)
        site.callback(self.agent.stop)
        self.folder = self.home / "agent"

    def section(self, name, peer, run=None, period=1):
        return (
            f'[file.{name}]\npeer = "{peer.name}"\npath = "{name}.key"\nport = {self.port}\n'
            f'address = "127.0.0.1:{peer.port}"\nperiod = {period}\nmax_age = {period + 60}\n'
        ) + (f'run = ["sh", "-c", "{run}"]\n' if run else "")

    def configure(self, *sections):
        (self.folder / "agent.toml").write_text("".join(sections))

    def key(self, name):
        with suppress(FileNotFoundError):
            return (self.folder / f"{name}.key").read_text()

    def row(self, name):
        rows = report.describe(str(self.home)).get("file", [])
        return next((row for row in rows if row["file"] == name), {})

    def reload(self):
        return ska("agent", "--reload", "--home", self.home)


def pair(deploy, **settings):
    site = deploy(nodes=1, **settings).start()
    return site, End(site, "alice"), End(site, "bob")


def shared(alice, bob, name, count=1):
    keys = set()

    def more():
        keys.update({alice.key(name)} & {bob.key(name)} - {None})
        return len(keys) >= count

    wait_for(more)
    return keys


def test_a_command_hears_of_each_key_and_one_that_fails_or_hangs_holds_up_nothing(deploy):
    site, alice, bob = pair(deploy)
    told, mended = alice.home / "told", alice.home / "mended"
    runs = {
        "good": f"env >> {told}",
        "failing": f"test -e {mended}",
        "hanging": f"test -e {mended} || sleep 600",
    }
    alice.configure(*(alice.section(name, bob, run) for name, run in runs.items()))
    bob.configure(*(bob.section(name, alice) for name in runs))
    for end in (alice, bob):
        end.agent.start()

    keys = shared(alice, bob, "good", 3)
    assert keys.isdisjoint(shared(alice, bob, "hanging", 2))
    assert {len(b64decode(key)) for key in keys} == {32}
    assert (alice.folder / "good.key").stat().st_mode & 0o777 == 0o600
    wait_for(lambda: "status 1" in str(alice.row("failing")["problem"]))
    wait_for(lambda: "did not end" in str(alice.row("hanging")["problem"]))
    with client(alice.agent) as http:
        assert metric(http.get("/metrics").text, 'file_problem{file="failing",peer="bob"}') == 1
        assert http.get("/health").status_code == 503
        mended.touch()
        wait_for(lambda: http.get("/health").status_code == 200)

    heard = told.read_text()
    assert len(set(re.findall(r"SKA_KEY_ID=(\w{32})\n", heard))) >= 2
    assert not any(key.strip() in heard + alice.agent.log.read_text() for key in keys)

    bob.agent.stop(kill=True)
    site.server.revoke("bob")
    wait_for(lambda: re.findall("SKA_KEY_STATE=(.*)", told.read_text())[-1] == "closed", seconds=40)
    assert alice.key("good") not in (bob.key("good"), *keys)
    wait_for(lambda: "bob was revoked" in ska("status", "--home", alice.home).stdout)


def test_a_reload_changes_what_has_changed_and_bad_settings_change_nothing(deploy):
    _, alice, bob = pair(deploy)
    assert "no agent is running" in alice.reload().stderr
    kept, added = (alice.section(name, bob, period=600) for name in ("kept", "added"))
    alice.configure(kept)
    bob.configure(*(bob.section(name, alice, period=600) for name in ("kept", "added")))
    for end in (alice, bob):
        end.agent.start()
    (key,) = shared(alice, bob, "kept")

    alice.configure(kept, added)
    assert alice.reload().returncode == 0
    (second,) = shared(alice, bob, "added")

    precious = alice.folder / "precious.key"
    private_key = random_key()
    precious.write_text(private_key)
    for bad, words in (
        ("[file.x", "agent.toml"),
        (f'metrics = "127.0.0.1:{bob.agent.port}"\n', "already in use"),
        (added.replace(f"port = {alice.port}", f"port = {bob.port}"), "cannot listen on UDP"),
        (alice.section("precious", bob), "not made by the agent"),
        (f'{added}run = ["no-such-program"]', "cannot find the program"),
    ):
        alice.configure(bad)
        done = alice.reload()
        assert (done.returncode, words in done.stderr) == (1, True), done.stderr
    assert (alice.key("kept"), alice.key("added")) == (key, second)
    with client(alice.agent) as http:
        assert http.get("/health").status_code == 200

    alice.configure(kept)
    assert alice.reload().returncode == 0
    assert (alice.key("kept"), alice.key("added") == second) == (key, False)
    assert alice.row("added") == {}

    # The random keys of a stop, and of a start that fails, go only where a key belongs.
    assert alice.agent.stop() == 0
    assert alice.key("kept") != key
    alice.configure(alice.section("precious", bob))
    assert "not made by the agent" in refused("agent", "--home", alice.home)
    assert precious.read_text() == private_key
    alice.configure(kept)
    alice.agent.start()
    assert shared(alice, bob, "kept") != {key}


def test_a_removed_output_that_cannot_be_closed_is_tried_again_after_a_restart_too(deploy):
    _, alice, bob = pair(deploy)
    mended, closed = alice.home / "mended", alice.home / "closed"
    alice.configure(alice.section("one", bob, f"test -e {mended} && touch {closed}"))
    alice.agent.start()
    alice.configure()
    assert alice.reload().returncode == 0
    alice.agent.stop(kill=True)
    alice.agent.start()
    with client(alice.agent) as http:
        wait_for(lambda: "is not yet closed" in http.get("/health").text)
        mended.touch()
        wait_for(lambda: http.get("/health").status_code == 200)
    assert closed.exists()


def test_a_file_that_cannot_be_replaced_is_removed_on_closing_and_the_command_is_told(tmp_path):
    path, told = tmp_path / "key", tmp_path / "told"
    run = "sh", "-c", f"echo $SKA_KEY_STATE >> {told}"
    output = FileOutput(File("x", 1, Timing(1, 2), (Peer("bob", b"", None),), str(path), run))
    output.install({ONLY: Key(Secret(b"k" * 32), "id", cut=False, last=False)})
    wait_for(lambda: output.survey().slots[ONLY].in_use)
    (tmp_path / ".key.ska").mkdir()
    with pytest.raises(StorageError, match="cannot write"):
        output.close()
    assert not path.exists()
    wait_for(lambda: output.survey() and told.read_text().split() == ["fresh", "closed"])


def test_an_output_that_is_stale_as_the_key_server_is_away_says_so(deploy):
    site, alice, bob = pair(deploy, link_lifetime=6)
    for end, peer in ((alice, bob), (bob, alice)):
        end.configure(end.section("one", peer))
        end.agent.start()
    shared(alice, bob, "one")
    site.nodes[0].kill()
    for end in (alice, bob):
        wait_for(lambda: end.row("one")["state"] == "stale")  # noqa: B023
        wait_for(lambda: "key server" in str(end.row("one")["problem"]))  # noqa: B023
    site.nodes[0].start()
    wait_for(lambda: (alice.row("one")["state"], alice.row("one")["problem"]) == ("fresh", None))


def test_the_guides_script_keys_stunnel(deploy):
    if not shutil.which("stunnel4"):
        pytest.skip("stunnel is absent; run .ci/setup.d/agent.sh")
    _, alice, bob = pair(deploy)
    guide = (GUIDES / "file.md").read_text()
    script = re.search(r"```sh\n(#!.*?)```", guide, re.S)[1]
    settings = re.findall(r"```ini\n(.*?)```", guide, re.S)
    with ExitStack() as stack:
        service = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        service.settimeout(0.2)
        ports = {"7000": free_port(), "7443": free_port(), "8000": service.getsockname()[1]}

        def local(text, end):
            text = re.sub(r":(\d{4})\b", lambda port: f":{ports[port[1]]}", text)
            return text.replace("/run/ska", str(end.folder)).replace("192.0.2.2", "127.0.0.1")

        for end, peer, text in zip((alice, bob), (bob, alice), settings, strict=True):
            (end.folder / "rekey").write_text(local(script, end))
            (end.folder / "rekey").chmod(0o700)
            (end.folder / "stunnel.conf").write_text(local(text, end))
            end.configure(end.section("stunnel", peer, period=3), 'run = ["./rekey"]')
            end.agent.start()
            wait_for((end.folder / "stunnel.psk").exists)
            argv = "stunnel4", end.folder / "stunnel.conf"
            stunnel = stack.enter_context(subprocess.Popen(argv, stderr=subprocess.DEVNULL))
            stack.callback(stunnel.terminate)

        def carries():
            with suppress(OSError), socket.create_connection(("127.0.0.1", ports["7000"])) as near:
                near.sendall(b"hello")
                with service.accept()[0] as far:
                    far.settimeout(10)
                    return far.recv(5) == b"hello"

        wait_for(carries)
        shared(alice, bob, "stunnel", 2)
        wait_for(carries)
        bob.agent.stop()
        wait_for(lambda: not carries())
        assert not any(carries() for _ in range(3))
