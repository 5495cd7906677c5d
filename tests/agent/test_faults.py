"""Damage, full disks, stopped commands and crowds: each is seen, and none spreads."""

import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from ska.agent.consumers.credentials import Consumers
from ska.agent.folder import Folder
from ska.agent.throwaway import AGENT, AgentProcess
from ska.common import files
from ska.common.addresses import free_port
from tests.agent.support import DAMAGE, client, context, home_of, wait_for
from tests.core.support import document
from tests.harness.commands import SKA, refused, ska, ska_json

ENC = "/api/v1/keys/bob/enc_keys"
V1 = Path(__file__).parents[1] / "formats/v1"


def problems(http):
    answer = http.get("/health")
    assert answer.status_code == (200 if answer.json() == {"status": "ok"} else 503)
    return " ".join(answer.json().get("problems", ()))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_consumer_is_named_harms_no_other_and_can_be_revoked(site, tmp_path, damage):
    folder = Folder(site.homes["alice"])
    consumers, home = Consumers(folder, "alice"), ("--home", folder.home)
    for name in ("hurt", "whole"):
        consumers.add(name, tmp_path / name)
    [file] = Path(folder.path).glob("*.hurt.consumer")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))

    with ExitStack() as stack:
        hurt, whole = (
            stack.enter_context(client(site.alice, context(tmp_path / name, tmp_path / name)))
            for name in ("hurt", "whole")
        )
        assert "run `ska consumer hurt --revoke`" in problems(whole)
        assert [each.name for each in consumers.listing() if each.problem] == ["hurt"]
        assert whole.get(ENC).status_code == 200
        consumers.add("third", tmp_path / "third")
        consumers.revoke("third")
        consumers.revoke("whole")
        assert whole.get(ENC).status_code == 401
        ska_json("consumer", "hurt", *home, "--revoke")
        assert hurt.get(ENC).status_code == 401
    assert folder.problems() == []


def test_every_flipped_bit_of_the_agents_files_is_seen(site):
    home = home_of(site, "flipped")
    with AgentProcess(home):
        pass
    folder = Folder(home)
    stored = [path for path in Path(folder.path).iterdir() if path.suffix not in ("", ".pem")]
    assert len(stored) == 4
    for path in stored:
        whole = path.read_bytes()
        for at in range(len(whole)):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
            [problem] = folder.problems()
            assert f"{path} is damaged" in problem
        done = ska("status", "--home", home)
        assert (done.returncode, path.name in done.stderr) == (1, True)
        path.write_bytes(whole)
    assert ska("status", "--home", home).returncode == 0


def test_a_lost_authority_is_not_quietly_replaced(site):
    agent = AgentProcess(home_of(site, "orphan"))
    (agent.home / "agent/authority.json").unlink()
    assert "authority.json is missing" in refused("agent", "--home", agent.home)
    ska_json("consumer", "throwaway", "--home", agent.home, "--revoke")
    shutil.rmtree(agent.bundle)
    with AgentProcess(agent.home) as again, client(again) as http:
        assert not problems(http)


def test_a_consumer_can_be_revoked_in_a_damaged_home(site):
    agent = AgentProcess(home_of(site, "wrecked"))
    (agent.home / "state/device.json").write_bytes(b"")
    ska_json("consumer", "throwaway", "--home", agent.home, "--revoke")
    assert ska_json("consumer", "--home", agent.home) == []


def test_files_of_format_1_migrate_again_after_a_crash_and_gain_a_checksum(tmp_path):
    home = shutil.copytree(V1 / "alice", tmp_path / "alice")
    der = ssl.PEM_cert_to_DER_cert((V1 / "router/cert.pem").read_text())
    [old] = (V1 / "alice/agent").glob("*.consumer")
    for _ in range(2):
        # The second time, as if killed between writing the new file and removing the old.
        shutil.copy(old, home / "agent")
        [row] = ska_json("consumer", "--home", home)
        assert (row["name"], row["fingerprint"], row["problem"]) == ("router", old.stem, None)
    for path in (home / "agent/authority.json", *home.glob("agent/*.consumer")):
        assert json.loads(path.read_text()).keys() > {"check", "format"}
    consumers = Consumers(Folder(home), "alice")
    assert consumers.with_certificate(der)
    consumers.add("second", tmp_path / "second")
    assert (tmp_path / "second/ca.pem").read_text() == (V1 / "router/ca.pem").read_text()
    consumers.revoke("router")
    assert not consumers.with_certificate(der)


def test_a_consumer_of_format_1_that_has_lost_its_name_is_refused_and_can_be_revoked(tmp_path):
    home = shutil.copytree(V1 / "alice", tmp_path / "alice")
    [file] = home.glob("agent/*.consumer")
    file.write_bytes(b"")
    der = ssl.PEM_cert_to_DER_cert((V1 / "router/cert.pem").read_text())
    assert not Consumers(Folder(home), "alice").with_certificate(der)
    [row] = ska_json("consumer", "--home", home)
    assert f"ska consumer {row['name']} --revoke" in row["problem"]
    ska_json("consumer", row["name"], "--home", home, "--revoke")
    assert not file.exists()


def test_a_later_format_is_named(tmp_path):
    (tmp_path / "agent").mkdir()
    (tmp_path / "agent/authority.json").write_text('{"format": 99}')
    [problem] = Folder(tmp_path).problems()
    assert "has format 99" in problem


def test_health_names_each_damaged_file_of_the_home_until_it_is_put_back(site):
    with AgentProcess(home_of(site, "ailing")) as agent, client(agent) as http:
        http.get(ENC).raise_for_status()
        for name in ("device.json", "tls.pem", "bob.links", "bob.pin", "../agent/authority.json"):
            path = agent.home / "state" / name
            # A call that is under way would save over the damage.
            with files.Locked(agent.home), files.Locked(agent.home / "state"):
                whole = path.read_bytes()
                path.write_bytes(whole.replace(text := document(path), DAMAGE["altered"](text)))
            assert f"{path.name} is damaged" in problems(http)
            path.write_bytes(whole)
            assert not problems(http)


def test_health_is_503_while_the_disk_is_full(site):
    if os.geteuid():
        pytest.skip("mounting a small disk needs root")
    home = home_of(site, "full")
    # The small disk covers the home, in a mount namespace that ends with the agent.
    script = f'cd {home} && mount -t tmpfs -o size=2m none {home} && cp -a . {home} && exec "$@"'
    command = "unshare", "--mount", "sh", "-c", script, "sh", *AGENT
    with AgentProcess(home, command=command) as agent, client(agent) as http:
        http.get(ENC).raise_for_status()
        assert not problems(http)
        filler = Path(f"/proc/{agent.process.pid}/root{home}/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(3 << 20))
        assert "No space left on device" in problems(http)
        # A key on a live link needs no more space, and a new link does.
        assert http.get(ENC).status_code == 200
        answer = http.get("/api/v1/keys/alice/enc_keys")
        assert (answer.status_code, "No space left" in answer.text) == (503, True)
        filler.unlink()
        assert not problems(http)
        assert http.get(ENC).status_code == 200


def test_a_rekey_that_is_stopped_in_mid_call_hangs_nothing_and_shows_in_health(deploy):
    site = deploy(nodes=1).start()
    home, *_ = (home_of(site, name) for name in ("alice", "bob", "carol"))
    device, server = site.open(home), site.nodes[0].pid
    with AgentProcess(home) as agent, client(agent) as http:
        http.get(ENC).raise_for_status()
        wait_for(lambda: device.status().server_link_expires_at)
        os.killpg(server, signal.SIGSTOP)
        with subprocess.Popen([*SKA, "rekey", "--home", home]) as rekey:
            try:
                # A pending call might be the agent's own.
                wait_for(psutil.Process(rekey.pid).net_connections)
                rekey.send_signal(signal.SIGSTOP)
                os.killpg(server, signal.SIGCONT)
                assert http.get(ENC).status_code == 200
                assert "Ctrl-Z" in problems(http)
                answer = http.get("/api/v1/keys/carol/enc_keys")
                assert (answer.status_code, "Ctrl-Z" in answer.text) == (503, True)
            finally:
                rekey.kill()
        assert not problems(http)
        assert http.get("/api/v1/keys/carol/enc_keys").status_code == 200


def test_a_held_home_loses_no_key_and_a_crowd_that_waits_takes_few_threads(site):
    home = home_of(site, "held")
    first, second = site.open(site.homes["bob"]).sessions("held", 2)
    with AgentProcess(home, "--rekey-every", "2s") as agent, client(agent) as http:
        http.get(f"/key/{first.id}?remoteSystemID=bob").raise_for_status()
        collect = f"/key/{second.id}?remoteSystemID=bob"
        paths = [collect, *[ENC, "/api/v1/keys/bob/status", "/capabilities", "/health"] * 24]
        threads = []
        with files.Locked(home / "state"), ThreadPoolExecutor(len(paths)) as pool:
            asked = [pool.submit(http.get, path) for path in paths]
            process = psutil.Process(agent.process.pid)
            wait_for(lambda: threads.append(process.num_threads()) or all(f.done() for f in asked))
            assert "Ctrl-Z" in problems(http)
        assert {future.result().status_code for future in asked} == {500, 503}
        assert max(threads) < 24
        assert http.get(collect).json()["key"] == second.reveal().hex()
        assert agent.stop() == 0


def test_idle_connections_take_no_thread_and_little_memory(site):
    port = free_port()
    agent = AgentProcess(home_of(site, "crowded"), "--metrics", f"127.0.0.1:{port}")
    with agent, client(agent) as http, ExitStack() as idle:
        assert not problems(http)
        process = psutil.Process(agent.process.pid)
        before = process.memory_info().rss
        for _ in range(750):
            idle.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(b"GET /")
        last = idle.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
        last.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        assert last.recv(12) == b"HTTP/1.1 200"
        assert process.num_threads() < 10
        assert process.num_fds() < 100
        assert process.memory_info().rss - before < 20 << 20


@pytest.mark.parametrize(
    "words", [("consumer", "app", "-o", "-"), ("agent", "--config", "-"), ("agent", "--home", "-")]
)
def test_a_dash_is_no_file_name(site, tmp_path, words):
    done = ska(*words, cwd=tmp_path, env={"SKA_HOME": str(site.homes["carol"])})
    assert (done.returncode, "cannot be a stream" in done.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == []
