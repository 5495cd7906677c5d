"""Seeded noise sources, one symbol to a byte, on which NIST's programs gave data/sources.json."""

import numpy as np

from tests.entropy.support import seeded


def _bytes(name, size):
    return np.frombuffer(seeded(size, name), np.uint8).copy()


def _sticky(name, size, mask, odds):
    """Repeat the last symbol with a chance of `odds` in 256."""
    fresh = _bytes(f"{name} coins", size) >= odds
    return (_bytes(name, size) & mask)[np.maximum.accumulate(np.arange(size) * fresh)]


def _same_start():
    """Every restart begins with the same symbol."""
    matrix = _bytes("same start", 1_000_000).reshape(1000, 1000)
    matrix[:, 0] = 7
    return matrix.ravel()


def _replayed():
    """Each restart replays the last one with its symbols moved up by one."""
    return (_bytes("replayed", 1000) + np.arange(1000)[:, None]).astype(np.uint8).ravel()


# Name: bits per symbol, and the symbols.
IID = {
    "bytes": (8, lambda: _bytes("bytes", 100_000)),
    "bits": (1, lambda: _bytes("fair bits", 100_003) & 1),
    "biased bits": (1, lambda: (_bytes("biased", 60_000) < 50).astype(np.uint8)),
    "two other values": (6, lambda: (_bytes("two", 40_001) & 32) + 3),
    "bell with gaps": (5, lambda: np.bitwise_count(_bytes("bell", 50_001)) * 3),
    "sticky nibbles": (4, lambda: _sticky("nibbles", 20_000, 15, 20)),
    "sticky bits": (1, lambda: _sticky("sticky", 20_000, 1, 40)),
    "drift": (7, lambda: (_bytes("drift", 20_000) % 100 + np.arange(20_000) // 4000).astype("u1")),
}
# Name: bits per symbol, the claimed min-entropy, and the symbols.
RESTART = {
    "bytes": (8, 7.3, lambda: _bytes("restart", 1_000_000)),
    "bits": (1, 0.9, lambda: _bytes("restart bits", 1_000_000) & 1),
    "sticky nibbles": (4, 2.5, lambda: _sticky("restart nibbles", 1_000_000, 15, 20)),
    "same start": (8, 6.0, _same_start),
    "replayed": (8, 5.0, _replayed),
}
