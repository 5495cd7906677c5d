import socket
import uuid
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor

import pytest
from etsi_qkd_014_client import QKD014Client
from qkdsec.client import ETSI014Client, KMEHTTPError
from qkdsec.doctor.probes import run_all

from ska import Device
from tests.agent.support import client
from tests.harness.commands import ska_json

ENC, DEC = "/api/v1/keys/bob/enc_keys", "/api/v1/keys/alice/dec_keys"
NOT_FOUND = "one or more keys specified are not found on KME"


def bundle(agent):
    return [str(agent.bundle / name) for name in ("cert.pem", "key.pem", "ca.pem")]


def wanted(*keys):
    return {"key_IDs": [{"key_ID": key["key_ID"]} for key in keys]}


def stored(alice):
    return alice.get("/api/v1/keys/bob/status").json()["stored_key_count"]


def test_etsi_qkd_014_client(site):
    alice, bob = (QKD014Client(f"localhost:{a.port}", *bundle(a)) for a in (site.alice, site.bob))

    code, status = alice.get_status("bob")
    assert (code, status.master_sae_id, status.slave_sae_id) == (200, "alice", "bob")

    posted = {"number": 5, "size": 1024, "extension_optional": {"x": 1}}
    for options, count, length in (({}, 1, 32), (posted, 5, 128)):
        _, issued = alice.get_key("bob", **options)
        ids = [key.key_id for key in issued.keys]
        _, collected = bob.get_key_with_key_IDs("alice", ids)
        assert [key.key for key in collected.keys] == [key.key for key in issued.keys]
        assert [len(b64decode(key.key)) for key in collected.keys] == [length] * count

    code, error = bob.get_key_with_key_IDs("alice", ids)
    assert (code, error.message) == (400, NOT_FOUND)


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_qkdsec(site, method):
    def connect(agent):
        cert, key, ca = bundle(agent)
        return ETSI014Client(f"https://127.0.0.1:{agent.port}", client_cert=(cert, key), verify=ca)

    with connect(site.alice) as alice, connect(site.bob) as bob:
        status = alice.status("bob")
        for size in (status.min_key_size, status.key_size, status.max_key_size):
            issued = alice.get_enc_keys("bob", number=3, size=size, method=method)
            assert bob.get_dec_keys("alice", key_ids=[key.key_id for key in issued]) == issued
            assert {8 * len(key.key) for key in issued} == {size}
        assert alice.status("bob").stored_key_count == status.stored_key_count - 9
        with pytest.raises(KMEHTTPError, match="number shall be"):
            alice.get_enc_keys("bob", number=status.max_key_per_request + 1, method=method)


def test_qkdsec_doctor_objects_only_where_it_departs_from_the_standard(site):
    cert, key, ca = bundle(site.alice)
    url = f"https://127.0.0.1:{site.alice.port}"
    with ETSI014Client(url, client_cert=(cert, key), verify=ca) as alice:
        results = run_all(alice, "bob").results
    objections = {result.name for result in results if result.status.name != "PASS"}
    assert objections - {"latency"} == {"dec_keys_roundtrip", "error_contract_404"}


def test_a_client_that_waits_to_send_its_body_is_told_to_go_on(site):
    head = f"POST {ENC} HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"
    plain = socket.create_connection(("127.0.0.1", site.alice.port), timeout=60)
    with site.alice.context().wrap_socket(plain, server_hostname="localhost") as tls:
        tls.sendall(head.encode())
        assert tls.recv(4096).startswith(b"HTTP/1.1 100")
        tls.sendall(b"{}")
        assert tls.recv(4096).startswith(b"HTTP/1.1 200")


def test_get_collects_once_and_only_at_the_slave(alice, bob):
    (key,) = alice.post(ENC).json()["keys"]
    assert str(uuid.UUID(key["key_ID"])) == key["key_ID"]

    assert alice.post("/api/v1/keys/bob/dec_keys", json=wanted(key)).status_code == 400
    assert bob.post("/api/v1/keys/carol/dec_keys", json=wanted(key)).status_code == 400
    answer = bob.get(DEC, params={"key_ID": key["key_ID"].upper()})
    assert answer.json() == {"keys": [key]}
    assert answer.headers["cache-control"] == "no-store"
    assert bob.get(DEC, params={"key_ID": key["key_ID"]}).json()["message"] == NOT_FOUND


def test_the_largest_batch_comes_back_in_the_order_asked(alice, bob):
    keys = alice.post(ENC, json={"number": 1024, "additional_target_sae_ids": []}).json()["keys"]
    assert len({key["key"] for key in keys}) == 1024
    assert bob.post(DEC, json=wanted(*keys[::-1])).json()["keys"] == keys[::-1]


def test_a_failed_batch_consumes_nothing(alice, bob):
    used, *keys = alice.get(ENC, params={"number": 3}).json()["keys"]
    bob.post(DEC, json=wanted(used)).raise_for_status()
    good = keys[0]["key_ID"]
    mistyped = good[:-1] + ("1" if good[-1] == "0" else "0")
    other_link = ("1" if good[0] == "0" else "0") + good[1:]

    for bad in (used["key_ID"], good, mistyped, other_link, str(uuid.uuid4()), "nonsense"):
        answer = bob.post(DEC, json=wanted(*keys, {"key_ID": bad}))
        assert (answer.status_code, answer.json()["message"]) == (400, NOT_FOUND)

    assert bob.post(DEC, json=wanted(*keys)).json()["keys"] == keys


@pytest.mark.parametrize(
    ("method", "path", "body", "words"),
    [
        ("GET", ENC + "?size=257", None, "size shall be a multiple of 8"),
        ("GET", ENC + "?size=32", None, "size shall be from 64 to 1024"),
        ("GET", ENC + "?size=2048", None, "size shall be from"),
        ("GET", ENC + "?size=1016", None, "reserved"),
        ("GET", ENC + "?size=376", None, "reserved"),
        ("GET", ENC + "?number=0", None, "number shall be"),
        ("GET", ENC + "?number=-1", None, "number shall be"),
        ("GET", ENC + "?number=1&number=2", None, "more than once"),
        ("GET", ENC + "?number=" + "9" * 5000, None, "whole number"),
        ("POST", ENC, b'{"number": true}', "whole number"),
        ("POST", ENC, b'{"size": 256.5}', "whole number"),
        ("POST", ENC, b"[]", "JSON object"),
        ("POST", ENC, b"\xff{", "JSON object"),
        ("POST", ENC, b"[" * 100_000, "JSON object"),
        ("POST", ENC, b" " * 2_000_000, "over 1 MiB"),
        ("POST", ENC, [b" " * 700_000] * 2, "over 1 MiB"),
        ("POST", ENC, b'{"extension_mandatory": [{"x": 1}]}', "not all extension_mandatory"),
        ("POST", ENC, b'{"extension_mandatory": {"x": 1}}', "not all extension_mandatory"),
        ("POST", ENC, b'{"additional_slave_SAE_IDs": ["carol"]}', "max_SAE_ID_count"),
        ("PUT", ENC, None, "no such request"),
        ("GET", "/api/v2/keys/bob/enc_keys", None, "no such request"),
        ("GET", "/api/v1/keys/nobody/enc_keys", None, "nobody is unknown"),
        ("GET", "/api/v1/keys/nobody/status", None, "nobody is unknown"),
        ("GET", "/api/v1/keys/alice/enc_keys", None, "is this device"),
        ("GET", "/api/v1/keys/..%2Fbob/enc_keys", None, "not a device name"),
        ("GET", "/api/v1/keys/bob/dec_keys", None, "name the keys"),
        ("POST", "/api/v1/keys/bob/dec_keys", b'{"key_IDs": ["x"]}', "name the keys"),
        ("POST", "/api/v1/keys/bob/dec_keys", b'{"key_IDs": []}', "from 1 to 1024"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_bad_request_gets_400_and_consumes_no_key(alice, method, path, body, words):
    before = stored(alice)
    answer = alice.request(method, path, content=iter(body) if type(body) is list else body)
    assert answer.status_code == 400
    assert words in answer.json()["message"]
    assert stored(alice) == before


def test_head_consumes_no_key(alice):
    before = stored(alice)
    assert alice.head(ENC).status_code == 400
    assert stored(alice) == before


def test_of_racing_collectors_one_wins_and_no_other_request_suffers(site, alice):
    keys = alice.get(ENC, params={"number": 40}).json()["keys"]
    with client(site.bob) as bob, ThreadPoolExecutor(16) as pool:
        asked = [key for key in keys for _ in range(3)]
        answers = list(pool.map(lambda key: bob.post(DEC, json=wanted(key)), asked))
    assert [answer.json()["keys"][0] for answer in answers if answer.is_success] == keys
    assert sum(answer.status_code == 400 for answer in answers) == 80


def test_a_consumer_cannot_collect_a_wireguard_key(site, bob):
    with Device.open(site.homes["alice"]) as issuer, Device.open(site.homes["bob"]) as collector:
        key = issuer.session("bob", bits=1016)
        assert bob.get(DEC, params={"key_ID": key.id}).status_code == 400
        assert bob.get(f"/key/{key.id}?remoteSystemID=alice").status_code == 400
        assert collector.collect("alice", key.id).reveal() == key.reveal()


def test_commands_share_the_home_with_the_agent(site, alice, bob):
    made = ska_json("session", "--home", site.homes["alice"], "--peer", "bob")
    before = alice.get(ENC).json()["keys"]
    ska_json("rekey", "--home", site.homes["alice"])
    keys = [{"key_ID": made["key_id"], "key": made["key"]}, *before, *alice.get(ENC).json()["keys"]]
    assert bob.post(DEC, json=wanted(*keys)).json()["keys"] == keys
    assert "wireguard" not in ska_json("status", "--home", site.homes["alice"])


def test_the_server_can_be_the_slave(site, alice):
    (key,) = alice.get("/api/v1/keys/server/enc_keys").json()["keys"]
    assert b64encode(site.server.collect("alice", key["key_ID"]).reveal()).decode() == key["key"]


def test_logs_and_metrics_hold_no_key(site, alice, bob):
    (key,) = alice.get(ENC).json()["keys"]
    bob.post(DEC, json=wanted(key)).raise_for_status()
    digits = b64decode(key["key"]).hex()
    bob.post(DEC, json=wanted({"key_ID": key["key"]}))
    bob.get(f"/key/{digits}?remoteSystemID=alice")
    bob.get(f"/key?remoteSystemID={digits}")

    metrics = bob.get("/metrics").text
    assert 'ska_agent_keys_total{operation="collected"}' in metrics
    seen = metrics + site.alice.log.read_text() + site.bob.log.read_text()
    assert "request failed" in seen
    assert key["key"] not in seen
    assert digits[:32] not in seen
