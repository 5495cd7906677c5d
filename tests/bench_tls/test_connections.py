"""Real handshakes on loopback: each contender is what it claims to be."""

import os
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from OpenSSL import SSL

from bench.errors import UsageError
from bench.tls import chains, contexts, exchange
from bench.tls.contenders import GROUPS, PSK, SCHEMES, SIZE_ONLY, Contender
from bench.tls.rig import Rig, RunFailed

PLAIN = Contender("X25519", "ed25519")
KEYED = Contender("X25519", PSK)

# Key share from client plus server: RFC 8446, section 4.2.8.2, and FIPS 203, table 3.
SHARES = {"X25519": 64, "P-256": 130, "P-384": 194, "P-521": 266}
SHARES |= {"MLKEM512": 800 + 768, "MLKEM768": 1184 + 1088, "MLKEM1024": 1568 + 1568}
SHARES["X25519MLKEM768"] = SHARES["X25519"] + SHARES["MLKEM768"]
SHARES["SecP256r1MLKEM768"] = SHARES["P-256"] + SHARES["MLKEM768"]
SHARES["SecP384r1MLKEM1024"] = SHARES["P-384"] + SHARES["MLKEM1024"]


@pytest.fixture(scope="module")
def rig():
    with Rig() as rig:
        yield rig


def extra_bytes(rig, contender):
    return rig.connect(contender)["handshake_bytes"] - rig.connect(PLAIN)["handshake_bytes"]


def records(count):
    """Leeway for the header and tag of each further TLS record."""
    return 22 * (1 + count // 16384)


@pytest.mark.parametrize("group", GROUPS)
def test_each_group_sends_its_own_key_shares(rig, group):
    assert extra_bytes(rig, Contender(group, "ed25519")) == pytest.approx(
        SHARES[group] - SHARES["X25519"], abs=10
    )


@pytest.mark.parametrize("sig", SCHEMES)
def test_mutual_tls_sends_a_second_chain(rig, sig):
    one, both = (rig.connect(Contender("X25519", sig, mutual)) for mutual in (False, True))
    assert both["handshake_bytes"] > 1.5 * one["handshake_bytes"]
    assert 0 < both["handshake_ms"] < both["first_byte_ms"] <= both["last_byte_ms"]
    assert both["client_cpu_ms"] > 0
    assert both["server_cpu_ms"] > 0


@pytest.mark.parametrize("sig", SIZE_ONLY)
def test_size_only_rows_send_two_keys_and_three_signatures(rig, sig):
    sizes = SIZE_ONLY[sig]
    expected = 2 * (sizes.public_key - 32) + 3 * (sizes.signature - 64)
    assert -4 <= extra_bytes(rig, Contender("X25519", sig)) - expected <= records(expected)


@pytest.mark.parametrize("pad", [1, 9, 59, 100])
def test_padding_adds_its_kilobytes(rig, pad):
    assert 0 <= extra_bytes(rig, replace(PLAIN, pad_kb=pad)) - 1000 * pad <= records(1000 * pad)


def test_the_largest_padding_that_the_refusal_names_works(rig):
    with pytest.raises(UsageError, match="use --pad 87 or less"):
        rig.connect(Contender("X25519", "mldsa87", pad_kb=88))
    assert rig.connect(Contender("X25519", "mldsa87", pad_kb=87))["handshake_bytes"] > 100_000


@pytest.mark.parametrize("size", [1, exchange.CHUNK_BYTES, exchange.CHUNK_BYTES + 1, 100_000_000])
def test_downloads_are_streamed(rig, size):
    rig.connect(PLAIN)
    tracemalloc.start()
    try:
        measures = rig.connect(PLAIN, size)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert measures["last_byte_ms"] > measures["first_byte_ms"]
    assert peak < 5_000_000


def test_a_failed_run_gives_the_reason_and_the_next_one_works(rig):
    with pytest.raises(RunFailed, match="no SKA device"):
        rig.connect(KEYED)
    assert rig.connect(PLAIN)["handshake_ms"] > 0


def handshake(client, server):
    """The client's and the server's connection."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:

        def accept():
            with listener.accept()[0] as sock:
                return exchange.serve(server, sock)

        served = pool.submit(accept)
        with socket.socket() as sock:
            tls, _ = exchange.download(client, sock, listener.getsockname(), 0)
        return tls, served.result()


def certified(contender, folder):
    chains.write_credentials(contender, folder)
    return [contexts.certificate_context(contender, folder, server=s) for s in (False, True)]


def keyed(client_key, server_key):
    return (
        contexts.psk_client_context(KEYED, lambda: (b"id", client_key), pytest.fail),
        contexts.psk_server_context(KEYED, {b"id": server_key}.__getitem__, pytest.fail),
    )


@pytest.mark.parametrize(
    ("claimed", "server", "complaint"),
    [
        (replace(PLAIN, group="X25519MLKEM768"), False, "group was x25519"),
        (replace(PLAIN, sig="mldsa65"), False, "signature was .'ed25519'"),
        (replace(PLAIN, mutual=True), True, r"signature was \[\]"),
        (KEYED, False, "use of a PSK was False"),
    ],
)
def test_a_silent_fallback_is_caught(tmp_path, claimed, server, complaint):
    tls = handshake(*certified(PLAIN, tmp_path))[server]
    with pytest.raises(exchange.FallbackError, match=complaint):
        exchange.check_negotiated(tls, claimed, server=server)
    assert exchange.check_negotiated(tls, PLAIN, server=server)


def test_the_psk_decides_whether_a_handshake_succeeds():
    key = os.urandom(32)
    client, server = handshake(*keyed(key, key))
    assert client.get_peer_certificate() is None
    assert exchange.check_negotiated(client, KEYED, server=False) == exchange.check_negotiated(
        server, KEYED, server=True
    )
    with pytest.raises((SSL.Error, ConnectionError)):
        handshake(*keyed(key, os.urandom(32)))


def test_a_psk_client_refuses_a_certificate(tmp_path):
    client, _ = keyed(os.urandom(32), b"")
    with pytest.raises(SSL.Error, match="certificate verify failed"):
        handshake(client, certified(PLAIN, tmp_path)[1])


def test_a_chain_from_another_root_is_refused(tmp_path):
    client, _ = certified(PLAIN, tmp_path)
    with pytest.raises(SSL.Error, match="certificate verify failed"):
        handshake(client, certified(PLAIN, tmp_path)[1])
