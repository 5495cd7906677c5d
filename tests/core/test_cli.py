"""The commands, as processes, against a real server."""

import base64
import os
import socket
import ssl
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import ska as package
from ska.cli import COMMANDS
from ska.common.addresses import free_port
from ska.common.documents import Format
from ska.device.transport.endpoint import tls_context
from ska.device.transport.network import Network
from ska.protocol.invite import Invite
from ska.protocol.route import Route
from ska.server import Server
from ska.server.throwaway import ServerProcess, probe_context
from tests.core.support import contents
from tests.harness import agree, configure
from tests.harness.commands import refused, ska, ska_json


def test_the_whole_story_by_commands(tmp_path):
    server, url = tmp_path / "my server", f"https://localhost:{free_port()}"
    previous = os.umask(0)
    try:
        assert ska_json("init", "--dir", server, "--url", url)["urls"] == [url]
        with ServerProcess(server, url) as process:
            ska_json("invite", "Alice", "bob", "--dir", server, "-o", tmp_path / "invites")
            for name in ("alice", "bob"):
                ska_json("enroll", tmp_path / f"invites/{name}.invite", "--home", tmp_path / name)
            alice, bob = ("--home", tmp_path / "alice"), ("--home", tmp_path / "bob")
            issued = ska_json("session", *alice, "--peer", "bob")
            collected = ska_json("session", *bob, "--peer", "alice", "--id", issued["key_id"])
            assert collected == issued | {"peer": "alice"}
            assert len(base64.b64decode(issued["key"])) == 32
            assert "already" in refused(
                "session", *bob, "--peer", "alice", "--id", issued["key_id"]
            )

            ska_json("rekey", *alice)
            issued = ska_json("session", env={"SKA_HOME": str(tmp_path / "alice")})
            collect = ("session", "--peer", "alice", "--id", issued["key_id"])
            assert ska_json(*collect, env={"SKA_DIR": str(server)})["key"] == issued["key"]
            assert "already" in refused(*collect, "--dir", server)

            fingerprint = ska_json("status", *bob)["fingerprint"]
            [peer] = ska_json("peers", *alice, "--repin", "bob", fingerprint)
            assert (peer["name"], peer["fingerprint"]) == ("bob", fingerprint)
            ska_json("revoke", "bob", "--dir", server)
            assert "revoked" in refused("rekey", *bob)
            assert "revoked" in refused("session", *alice, "--peer", "bob")
            listed = ska_json("devices", "--dir", server)
            assert [(row["name"], row["status"]) for row in listed] == [
                ("alice", "active"),
                ("bob", "revoked"),
            ]
            assert ska_json("audit", "--dir", server)[-1]["event"] == "revoked"
            assert "STATUS" in ska("devices", "--dir", server).stdout
            for path in tmp_path.rglob("*"):
                if path != process.log:
                    assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    finally:
        os.umask(previous)


def test_the_demo_ends_with_one_key_at_both_devices():
    keys = ska_json("demo")["keys"]
    assert keys["alice"] == keys["bob"]


def test_the_paper_profile_uses_its_cost_and_rsa(deploy):
    site = deploy(nodes=1, profile="paper").start()
    assert site.server.config.cost == (3, 65536, 4)
    site.agree_with_server(alice := site.enrol())
    assert len(Path(alice.home, "state/tls.pem").read_text().split("END")[0]) > 1600


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command):
    assert ska(command, "--help").stdout.startswith(f"usage: ska {command}")


def test_version_and_usage_errors():
    assert ska("--version").stdout == f"ska {package.__version__}\n"
    for args in ([], ["nonsense"], ["session", "--id", "x"], ["session", "--dir", "x"], ["init"]):
        assert ska(*args).returncode == 2


def test_a_key_on_a_live_link_imports_no_http_client(live):
    alice, bob = live.enrol("light-a"), live.enrol("light-b")
    agree(alice, bob)
    ska_json("sync", "--home", alice.home)
    argv = [sys.executable, "-X", "importtime", "-m", "ska", "session", "--peer", bob.name]
    done = subprocess.run([*argv, "--home", alice.home], capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "ska.protocol.tree" in imported
    assert not imported & {"httpx", "ssl", "socket", "sqlite3", "nacl", "argon2", "inspect"}


def test_a_server_that_is_down_or_foreign_costs_no_invite(live, tmp_path):
    port = free_port()
    with Server.init(tmp_path / "other", f"https://127.0.0.1:{port}") as other:
        other.invite("alice", tmp_path / "invite")
    enroll = ("enroll", tmp_path / "invite", "--home", tmp_path / "home")
    assert "ska serve" in refused(*enroll)
    url = f"https://127.0.0.1:{port}"
    with ServerProcess(live.path, url, "--listen", f"127.0.0.1:{port}", "--workers", "1"):
        assert "wrong certificate" in refused(*enroll)
    with ServerProcess(other.path, url, "--workers", "1"):
        assert ska_json(*enroll)["name"] == "alice"


def test_an_option_opens_the_metrics_port(live):
    listen, metrics = (f"127.0.0.1:{free_port()}" for _ in range(2))
    options = "--listen", listen, "--metrics", metrics, "--workers", "1"
    with ServerProcess(live.path, f"https://{listen}", *options):
        assert "ska_store_up 1" in httpx.get(f"http://{metrics}/metrics", trust_env=False).text


def test_a_device_moves_to_the_next_url(deploy):
    site = deploy(nodes=2)
    site.nodes[1].start()
    site.agree_with_server(site.enrol())


def test_bad_input_gets_one_line(live, tmp_path):
    server, home = ("--dir", live.path), ("--home", live.enrol("bad-input").home)
    (tmp_path / "cut").write_bytes(live.invite("cut").read_bytes()[:-200])
    before = contents(live.path).keys()
    for cause, args in [
        ("damaged", ("enroll", tmp_path / "cut", "--home", tmp_path / "h")),
        ("No such file", ("enroll", tmp_path / "none", "--home", tmp_path / "h")),
        ("no device is enrolled", ("status", "--home", tmp_path / "h")),
        ("ghost is unknown", ("session", *home, "--peer", "ghost")),
        ("not an SKA key id", ("session", *home, "--peer", "x", "--id", "1234")),
        ("not a fingerprint", ("peers", *home, "--repin", "x", "1234")),
        ("no key server", ("devices", "--dir", tmp_path)),
        ("never overwritten", ("init", *server, "--url", "https://127.0.0.1:1")),
        ("https://HOST:PORT", ("init", "--dir", tmp_path / "n", "--url", "ftp://x")),
        ("already in use", ("serve", *server)),
        ("already exists", ("invite", "new", *server, "-o", tmp_path / "cut")),
        ("open invite", ("invite", "cut", *server, "-o", tmp_path / "again")),
        ("choose from", ("invite", "new", *server, "-o", tmp_path / "x", "--scheme", "x")),
        ("unknown", ("revoke", "ghost", *server)),
    ]:
        assert cause in refused(*args)
    assert contents(live.path).keys() == before
    assert [path.name for path in tmp_path.iterdir()] == ["cut"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"urls": ("https://127.0.0.1:1;",)}, "has a port"),
        ({"ca": b"no certificate"}, "cannot load the certificate"),
    ],
)
def test_an_invite_that_the_transport_cannot_use_gets_one_line(site, change, cause):
    path = site.invite()
    path.write_bytes(Invite.decode(path.read_bytes())._replace(**change).encode())
    assert cause in refused("enroll", path, "--home", site.file())


@pytest.mark.parametrize(("url", "ca"), [("ht\x13ps://a", ""), ("https://127.0.0.1:1", "é")])
def test_the_transport_names_a_url_or_ca_that_it_cannot_use(site, url, ca):
    ca = ca or (site.path / "ca.pem").read_text()
    with pytest.raises(package.SkaError, match=r"control character|cannot load"):
        Network([Route((url,), ca.encode())], str(site.path / "probe.pem")).deliver(b"", 5, bytes)


def test_an_unknown_format_version_is_named(site):
    home = site.enrol().home
    later = Format(dict.fromkeys(range(1, 99)))
    Path(home, "state", "device.json").write_bytes(later.encode("device.json", {}))
    assert "format 99" in refused("session", "--home", home)
    site.execute("UPDATE ska_meta SET format = 99, tag = ?", bytes(32))
    assert "format 99" in refused("devices", "--dir", site.path)
    configure(site.path, colour=1)
    assert "'colour' is not a setting" in refused("serve", "--dir", site.path)


def test_the_door_needs_a_certificate_and_tls_1_3(live):
    url = live.server.config.urls[0] + "/health"
    context = probe_context(live.path)
    assert httpx.get(url, verify=context, trust_env=False).json() == {"status": "ok"}
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    for weak in (context, ssl.create_default_context(cafile=live.path / "ca.pem")):
        with pytest.raises(httpx.TransportError):
            httpx.get(url, verify=weak, trust_env=False)


def test_the_server_takes_a_devices_first_key_share(live):
    path, address = live.path, live.server.config.listen
    context = tls_context(live.directory.route, str(path / "probe.pem"))
    sent = []
    context._msg_callback = lambda _, direction, version, content, kind, data: sent.append(kind)
    context.wrap_socket(socket.create_connection(address), server_hostname=address.host).close()
    assert [getattr(kind, "name", "") for kind in sent].count("CLIENT_HELLO") == 1


def test_an_oversized_request_is_refused_before_it_is_sent(live):
    host, port = live.server.config.listen
    with probe_context(live.path).wrap_socket(
        socket.create_connection((host, port), timeout=15), server_hostname=host
    ) as connection:
        connection.sendall(
            b"POST /v2/messages HTTP/1.1\r\nhost: x\r\ncontent-length: 999999\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
