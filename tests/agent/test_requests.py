"""Requests as real clients send them, and failures below HTTP."""

import socket
import ssl
from base64 import b64decode

import pytest

from ska.common.addresses import free_port
from tests.agent.support import client, context, metric
from tests.harness.commands import ska, ska_json

ENC = "/api/v1/keys/bob/enc_keys"


def test_a_body_counts_with_get_too_and_must_not_contradict_the_query(alice, bob):
    keys = alice.request("GET", ENC, json={"number": 2, "size": 512}).json()["keys"]
    assert [len(b64decode(key["key"])) for key in keys] == [64, 64]
    collect = "/api/v1/keys/alice/dec_keys"
    one_each = bob.post(f"{collect}?key_ID={keys[0]['key_ID']}", json={"key_IDs": keys[1:]})
    assert one_each.status_code == 400
    assert bob.request("GET", collect, json={"key_IDs": keys}).json()["keys"] == keys
    assert alice.post(f"{ENC}?size=128", json={"size": 512}).status_code == 400
    assert alice.post(f"{ENC}?size=512", json={"size": 512}).status_code == 200
    skip = alice.request("GET", "/key?remoteSystemID=bob", json={"size": 512})
    assert skip.status_code == 400


@pytest.mark.parametrize(
    "path",
    [f"/{ENC}", f"{ENC}/", "/api/v1/keys//bob/status", "//key?remoteSystemID=bob", "/entropy/"],
)
def test_extra_slashes_mean_nothing(site, alice, path):
    assert alice.get(f"https://127.0.0.1:{site.alice.port}{path}").status_code == 200


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("foreign", [False, True])
def test_a_refused_certificate_gets_an_alert_and_is_counted(site, alice, version, foreign):
    before = metric(alice.get("/metrics").text, "handshakes_failed_total")
    wrong = context(site.alice.bundle, site.bob.bundle if foreign else None)
    wrong.maximum_version = version
    with (
        socket.create_connection(("127.0.0.1", site.alice.port), timeout=60) as plain,
        pytest.raises(ssl.SSLError, match="ALERT"),
    ):
        wrong.wrap_socket(plain, server_hostname="localhost").recv(1)
    assert metric(alice.get("/metrics").text, "handshakes_failed_total") == before + 1
    assert "a TLS handshake failed" in site.alice.log.read_text()


def test_listening_on_all_of_ipv6_takes_ipv4_too(network):
    network.start()
    host, port = network.host("alice"), free_port()
    host.agent = network.agent(host, "--listen", f"[::]:{port}")
    host.agent.port = port
    with host.space.entered():
        host.agent.start()
    assert host.get("/entropy").status_code == 200


def test_a_consumer_can_be_limited_to_named_peers(site, bob, tmp_path):
    home = "--home", site.alice.home
    made = ska_json("consumer", "narrow", "--peer", "Carol", "-o", tmp_path, *home)
    assert made["peers"] == ["carol"]
    [key] = bob.get("/api/v1/keys/alice/enc_keys").json()["keys"]
    collect = f"/api/v1/keys/bob/dec_keys?key_ID={key['key_ID']}"
    with client(site.alice, context(tmp_path, tmp_path)) as narrow, client(site.alice) as wide:
        for path in (ENC, collect, "/api/v1/keys/BOB/status", "/key?remoteSystemID=server"):
            assert narrow.get(path).status_code == 401
        assert narrow.get("/api/v1/keys/carol/enc_keys").status_code == 200
        assert narrow.get("/capabilities").json()["remoteSystemID"] == ["carol"]
        assert wide.get(collect).json()["keys"] == [key]
    ska_json("consumer", "narrow", "--revoke", *home)
    assert ska("consumer", "--peer", "bob", *home).returncode == 2
