"""The emulated path reproduces published behaviour.

These count round trips. A busy machine only ever adds time, so each takes the best of three.
"""

import pytest

from bench.net import Conditions
from bench.tls.contenders import Contender
from bench.tls.rig import Rig

RTT = 100.0
CLASSIC = Contender("X25519", "p256")
HYBRID = Contender("X25519MLKEM768", "p256")
POST_QUANTUM = Contender("X25519MLKEM768", "mldsa65")


@pytest.fixture
def rig(path):
    with Rig(path) as rig:
        yield rig


def fastest(rig, contender, measure="handshake_ms", size=0):
    return min(rig.connect(contender, size)[measure] for _ in range(3))


def test_a_hybrid_handshake_takes_two_round_trips_and_its_first_byte_three(path, rig):
    path.apply(Conditions(RTT))
    assert fastest(rig, HYBRID) // RTT == 2
    assert fastest(rig, HYBRID, "first_byte_ms") // RTT == 3


@pytest.mark.parametrize(("window", "fits", "overflows"), [(10, 12, 15), (30, 40, 45)])
def test_padding_past_the_initial_window_adds_a_round_trip(path, rig, window, fits, overflows):
    path.apply(Conditions(RTT))
    path.set_initcwnd(window)
    assert fastest(rig, Contender("X25519", "p256", pad_kb=fits)) // RTT == 2
    assert fastest(rig, Contender("X25519", "p256", pad_kb=overflows)) // RTT == 3


def test_the_post_quantum_share_shrinks_as_the_download_grows(path, rig):
    path.apply(Conditions(20.0, rate_mbit=2.0))
    small, large = (
        fastest(rig, POST_QUANTUM, "last_byte_ms", size)
        / fastest(rig, CLASSIC, "last_byte_ms", size)
        for size in (0, 200 * 1024)
    )
    assert small > 1.4
    assert large < 1.2


def test_wire_bytes_are_the_payload_and_its_headers(rig):
    rig.connect(CLASSIC)
    assert 1.03e6 < rig.connect(CLASSIC, 1_000_000)["wire_bytes"] < 1.2e6


def test_a_lost_syn_takes_the_handshake_past_one_second(path, rig):
    """Loss hits the SYN or its answer in 8% of runs at 4%, and so decides the 95th percentile."""
    path.apply(Conditions(31.0, loss_pct=15.0))
    # Each run has a 28% chance, so a hundred without one is beyond belief.
    assert any(rig.connect(HYBRID)["handshake_ms"] > 1000 for _ in range(100))


def test_a_larger_handshake_widens_the_window_and_saves_a_round_trip(path, bench):
    """What puts ML-DSA ahead of RSA at 200 KiB in the `kampanakis` preset."""
    contenders = "--contender P-256/rsa2048,SecP256r1MLKEM768/mldsa65 --no-ska"
    rsa, mldsa = bench(f"tls {contenders} --rtt 100 --initcwnd 20 --size 200KiB --runs 3")[
        "results"
    ]
    trips = [min(each["series"]["last_byte_ms"]) // RTT for each in (rsa, mldsa)]
    windows = [max(each["series"]["server_window_segments"]) for each in (rsa, mldsa)]
    assert trips == [6, 5]
    assert windows[0] < 200 * 1024 / 1448 / 7 < windows[1]
