"""TLS-PSK, for consumers and for Python programs."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ska.agent.throwaway import AgentProcess
from ska.common.addresses import free_port
from tests.agent.support import client, home_of, metric, wait_for
from tests.harness.commands import ska_json
from tests.harness.services import ROOT

TLS_1_2 = "DHE-PSK-AES256-CBC-SHA384", "DHE-PSK-AES256-CBC-SHA", "DHE-PSK-AES256-GCM-SHA384"


@pytest.fixture(scope="module")
def cisco(site):
    with AgentProcess(home_of(site, "cisco")) as agent:
        agent.router = add(agent, "router")
        yield agent


def add(agent, name, *options):
    folder = agent.home / name
    made = ska_json("consumer", name, "--psk", "-o", folder, "--home", agent.home, *options)
    assert made["credential"] == "psk"
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    return [(folder / file).read_text().strip() for file in ("psk.identity", "psk.hex")]


def s_client(agent, credential, path, *options):
    argv = ["openssl", "s_client", "-connect", f"127.0.0.1:{agent.port}", "-ign_eof", *options]
    argv += ["-psk_identity", credential[0], "-psk", credential[1]]
    request = f"GET {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
    done = subprocess.run(argv, input=request, capture_output=True, text=True, timeout=60)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "options",
    [
        ("-tls1_3",),
        ("-tls1_3", "-groups", "ffdhe8192:X25519"),
        *(("-tls1_2", "-cipher", cipher) for cipher in TLS_1_2),
    ],
)
def test_openssl_gets_a_key_that_the_peer_collects(cisco, bob, options):
    printed = s_client(cisco, cisco.router, "/key?remoteSystemID=bob", *options)
    issued = json.loads(re.search(r'\{"keyId".*?\}', printed)[0])
    assert bob.get(f"/key/{issued['keyId']}?remoteSystemID=cisco").json() == issued
    assert "no peer certificate" in printed


@pytest.mark.parametrize("version", ["-tls1_2", "-tls1_3"])
def test_a_wrong_key_or_identity_gets_an_alert_a_log_line_and_a_count(cisco, version):
    identity, key = cisco.router
    with client(cisco) as http:
        before = metric(http.get("/metrics").text, "handshakes_failed_total")
        for wrong in ((identity, "ab" * 32), ("nobody", key), ("throwaway", key), ("../x", key)):
            printed = s_client(cisco, wrong, "/entropy", version)
            assert ("alert" in printed, "randomStr" in printed) == (True, False)
        assert metric(http.get("/metrics").text, "handshakes_failed_total") == before + 4
    assert "no consumer has that PSK identity" in cisco.log.read_text()
    assert key not in cisco.log.read_text()


def test_a_client_that_tries_to_resume_is_served(cisco, tmp_path):
    for option in ("-sess_out", "-sess_in"):
        options = "-tls1_2", option, tmp_path / "session"
        assert "randomStr" in s_client(cisco, cisco.router, "/entropy", *options)


def test_a_psk_consumer_has_etsi_014_its_own_peers_and_can_be_revoked(cisco):
    limited = add(cisco, "limited", "--peer", "bob")
    assert "key_ID" in s_client(cisco, limited, "/api/v1/keys/bob/enc_keys")
    assert "HTTP/1.1 401" in s_client(cisco, limited, "/api/v1/keys/alice/enc_keys")
    assert limited[1] not in str(ska_json("consumer", "--home", cisco.home))
    ska_json("consumer", "limited", "--revoke", "--home", cisco.home)
    assert "HTTP/1.1" not in s_client(cisco, limited, "/entropy")


def test_skip_qkd_gets_in_by_its_psk_alone(cisco, site):
    """Its PSK-only mode fails before it connects, so it also has a certificate: another agent's."""
    code = (
        "import sys; from skip_qkd.skip_qkd import *; _, at, name, key, *files = sys.argv\n"
        "skip = SkipQKDClient(at, 'id', MTLSConfig(*files), PSKConfig(name, bytes.fromhex(key)))\n"
        "print(len(skip.request_key('bob')['key']))"
    )
    foreign = (site.bob.bundle / name for name in ("ca.pem", "cert.pem", "key.pem"))
    argv = [sys.executable, "-c", code, f"localhost:{cisco.port}", *cisco.router, *foreign]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.stdout == "64\n", done.stderr


def test_an_opening_that_comes_in_pieces_or_never_ends_harms_nothing(cisco):
    with socket.create_connection(("127.0.0.1", cisco.port), timeout=60) as slow:
        for piece in (b"\x16\x03", b"\x01\x00\x40", b"\x01"):
            slow.sendall(piece)
            with client(cisco) as http:
                assert http.get("/entropy").status_code == 200
        slow.shutdown(socket.SHUT_WR)
        wait_for(lambda: "the client hung up" in cisco.log.read_text())


def test_the_guide_for_python_programs_works(site):
    guide, port = (ROOT / "docs/guides/tls.md").read_text(), str(free_port())
    server, caller = re.findall(r"```python\n(.*?)```", guide.replace("7443", port), re.S)

    def start(code, name):
        env = os.environ | {"SKA_HOME": str(site.homes[name])}
        return subprocess.Popen(
            [sys.executable, "-c", code], env=env, stdout=subprocess.PIPE, text=True
        )

    with start(server, "bob") as serving:
        try:
            listening = f":{int(port):04X} 00000000:0000 0A"
            wait_for(lambda: listening in Path("/proc/net/tcp").read_text())
            assert start(caller, "alice").communicate()[0] == "hello, alice\n"
        finally:
            serving.kill()
