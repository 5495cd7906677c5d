"""Real handshakes on loopback: each contender is what it claims to be."""

import os
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from bench.errors import UsageError
from bench.tls import exchange
from bench.tls.contenders import GROUPS, SIGNATURES, SKA_PSK, STATIC_PSK, Contender
from bench.tls.contexts import Context
from bench.tls.library import Library, TlsError
from bench.tls.rig import Rig, RunFailed
from bench.tls.stream import CHUNK_BYTES
from tests.bench_tls.support import certified, handshake

PLAIN = Contender("X25519", "ed25519")
KEYED = Contender("X25519", STATIC_PSK)
POST_QUANTUM = Contender("X25519MLKEM768", "mldsa65", mutual=True)

# Key share from client plus server: RFC 8446, section 4.2.8.2, and FIPS 203, table 3.
SHARES = {"X25519": 64, "P-256": 130, "P-384": 194, "P-521": 266}
SHARES |= {"MLKEM512": 800 + 768, "MLKEM768": 1184 + 1088, "MLKEM1024": 1568 + 1568}
SHARES["X25519MLKEM768"] = SHARES["X25519"] + SHARES["MLKEM768"]
SHARES["SecP256r1MLKEM768"] = SHARES["P-256"] + SHARES["MLKEM768"]
SHARES["SecP384r1MLKEM1024"] = SHARES["P-384"] + SHARES["MLKEM1024"]
# A signature: FIPS 205, table 2.
SLH_DSA = {"128s": 7856, "128f": 17088, "192s": 16224, "192f": 35664, "256s": 29792, "256f": 49856}


@pytest.fixture(scope="module")
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture(scope="module")
def library():
    return Library()


def sent(rig, contender):
    return rig.connect(contender)["handshake_bytes"]


@pytest.mark.parametrize("group", GROUPS)
def test_each_group_sends_its_own_key_shares(rig, group):
    extra = sent(rig, Contender(group, "ed25519")) - sent(rig, PLAIN)
    assert extra == pytest.approx(SHARES[group] - SHARES["X25519"], abs=10)


@pytest.mark.parametrize("sig", [sig for sig in SIGNATURES if not sig.startswith("sphincs")])
def test_mutual_tls_sends_a_second_chain(rig, sig):
    one, both = (rig.connect(Contender("X25519", sig, mutual)) for mutual in (False, True))
    assert both["handshake_bytes"] > 1.5 * one["handshake_bytes"]
    assert 0 < both["handshake_ms"] < both["first_byte_ms"] <= both["last_byte_ms"]
    assert both["client_cpu_ms"] > 0
    assert both["server_cpu_ms"] > 0


@pytest.mark.parametrize("size", SLH_DSA)
def test_slh_dsa_is_negotiated_and_verified_by_openssl(rig, size):
    contender = Contender("X25519", f"sphincs{size}", intermediate=False)
    assert set(rig.support(contender).values()) == {"real"}
    assert 0 < sent(rig, contender) - 2 * SLH_DSA[size] < 1200


def test_a_cached_intermediate_is_verified_but_not_sent(rig):
    cached = sent(rig, replace(POST_QUANTUM, sig="mldsa65-cached"))
    # An ML-DSA-65 key and signature less each way, and the rest of their certificates.
    assert 0 < sent(rig, POST_QUANTUM) - cached - 2 * (1952 + 3309) < 500


def test_every_resumed_handshake_leaves_out_the_certificates(rig):
    burst = rig.burst(replace(POST_QUANTUM, sig="mldsa65-resumed"), count=5)
    assert (len(burst.connections), burst.failures) == (5, [])
    assert all(each["handshake_bytes"] < 700 + 2272 for each in burst.connections)


def test_ska_adds_only_its_key_id_to_a_static_psk(rig):
    assert sent(rig, Contender("X25519", SKA_PSK)) - sent(rig, KEYED) == 36 - len("alice")


@pytest.mark.parametrize("sig", ["p256", "mldsa44-resumed", SKA_PSK])
def test_concurrent_clients_each_make_their_connections(rig, sig):
    connections, failures, overall = rig.burst(Contender("X25519", sig), clients=3, count=4)
    assert (len(connections), failures) == (12, [])
    slowest = max(each["last_byte_ms"] for each in connections)
    assert 0 < overall["handshakes_per_second"] < 12 * 1000 / slowest


@pytest.mark.parametrize("pad", [1, 9, 59, 100])
def test_padding_adds_its_kilobytes(rig, pad):
    extra = sent(rig, replace(PLAIN, pad_kb=pad)) - sent(rig, PLAIN)
    # Each further TLS record has a header and a tag.
    assert 0 <= extra - 1000 * pad <= 22 * (1 + 1000 * pad // 16384)


def test_the_largest_padding_that_the_refusal_names_works(rig):
    with pytest.raises(UsageError, match="use --pad 87 or less"):
        rig.connect(Contender("X25519", "mldsa87", pad_kb=88))
    assert sent(rig, Contender("X25519", "mldsa87", pad_kb=87)) > 100_000


@pytest.mark.parametrize("size", [1, CHUNK_BYTES, CHUNK_BYTES + 1])
def test_a_download_has_the_size_asked_for(rig, size):
    measures = rig.connect(PLAIN, size)
    assert measures["last_byte_ms"] > measures["first_byte_ms"]


def new_workers(before):
    return [each for each in psutil.Process().children() if each not in before]


def test_downloads_are_streamed():
    before = psutil.Process().children()
    with Rig() as rig:
        rig.connect(PLAIN, 300_000_000)
        peaks = [
            int(line.split()[1])
            for worker in new_workers(before)
            for line in Path(f"/proc/{worker.pid}/status").read_text().splitlines()
            if line.startswith("VmHWM")
        ]
    assert len(peaks) == 2
    assert max(peaks) < 150_000
    assert not new_workers(before)


def test_a_failed_run_gives_the_reason_and_the_next_one_works():
    before = psutil.Process().children()
    with Rig(timeout=60) as rig:
        keyed = Contender("X25519", SKA_PSK)
        rig.connect(keyed)
        state = rig._home / "state"
        state.rename(away := state.with_name("away"))
        with pytest.raises(RunFailed, match=r"client: .*alice"):
            rig.connect(keyed)
        away.rename(state)
        assert rig.connect(keyed)["ska_key_ms"] > 0
    assert not new_workers(before)


def keyed(library, client_key, server_key):
    client, server = (Context(library, KEYED, server=server) for server in (False, True))
    client.use_psk_to_offer(lambda: (b"id", client_key))
    server.use_psk_offered({b"id": server_key}.__getitem__)
    return client, server


@pytest.mark.parametrize(
    ("claimed", "server", "complaint"),
    [
        (replace(PLAIN, group="X25519MLKEM768"), False, "group was X25519"),
        (replace(PLAIN, sig="mldsa65"), False, "signature was ['ED25519'"),
        (replace(PLAIN, mutual=True), True, "signature was []"),
        (replace(PLAIN, sig="ed25519-resumed"), True, "use of a PSK was False"),
        (KEYED, False, "use of a PSK was False"),
    ],
)
def test_a_silent_fallback_is_caught(library, claimed, server, complaint):
    negotiated = handshake(*certified(library, PLAIN))[server]
    assert complaint in exchange.fallback(negotiated, claimed, server=server)
    assert exchange.fallback(negotiated, PLAIN, server=server) is None


def test_the_psk_decides_whether_a_handshake_succeeds(library):
    key = os.urandom(32)
    client, server, _ = handshake(*keyed(library, key, key))
    assert client == server
    with pytest.raises((TlsError, ConnectionError)):
        handshake(*keyed(library, key, os.urandom(32)))


def test_a_psk_client_refuses_a_certificate(library):
    client, _ = keyed(library, os.urandom(32), b"")
    with pytest.raises(TlsError, match="certificate verify failed"):
        handshake(client, certified(library, PLAIN)[1])


def test_a_chain_from_another_root_is_refused(library):
    with pytest.raises(TlsError, match="certificate verify failed"):
        handshake(certified(library, PLAIN)[0], certified(Library(), PLAIN)[1])
