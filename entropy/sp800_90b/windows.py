"""Predictors that look at recent symbols: sections 6.3.7 and 6.3.8."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from entropy._bits import Bytes, spans
from entropy._jit import Kernel
from entropy.sp800_90b.scoreboard import ONES, ROUNDS, Flags, Scoreboard, record, score_sheet
from entropy.sp800_90b.sequence import Estimate, Symbols

_WINDOWS = (63, 255, 1023, 4095)
_LAGS = 128


def multi_mcw(s: Symbols) -> Estimate | None:
    """Section 6.3.7: guess the commonest symbol in a window."""
    if len(s) <= _WINDOWS[-1]:
        return None
    values, hits = s.values, score_sheet(len(_WINDOWS), len(s))
    for row, window in zip(hits, _WINDOWS, strict=True):
        if s.k == 2:
            _majority_hits.for_bits(s.bits)(values, window, row)
        else:
            right = np.zeros(len(s), np.bool_)
            _window_hits.for_bits(s.bits)(values, window, np.zeros(s.k, np.int64), right)
            record(row, right)
    board = Scoreboard(s, len(_WINDOWS))
    board.play(hits)
    return board.estimate(len(s) - _WINDOWS[0])


@Kernel
def _majority_hits(packed: Bytes, window: int, hits: Bytes) -> None:
    """A window is one bit short of `size` bytes. An odd number of bits has no tie."""
    size, ones = (window + 1) >> 3, 0
    for i in range(size):
        ones += ONES[packed[i]]
    last = packed[size - 1] & 1
    hits[size - 1] = 1 if (2 * (ones - last) > window) == last else 0
    for i in range(size, len(packed)):
        entering, leaving, guesses = packed[i], packed[i - size], 0
        for bit in range(7, -1, -1):
            ones -= (leaving >> bit) & 1
            guesses += guesses + (2 * ones > window)
            ones += (entering >> bit) & 1
        hits[i] = guesses ^ entering ^ 255


@Kernel
def _window_hits(values: Bytes, window: int, standing: NDArray[np.int64], right: Flags) -> None:
    # A symbol's standing packs its count, its last position and itself, so that the largest
    # is the commonest, and of those the latest.
    one, best = 1 << 40, 0
    for i in range(len(values)):
        value = values[i]
        if i >= window:
            right[i] = best & 255 == value
            leaving = values[i - window]
            standing[leaving] -= one
            if best & 255 == leaving:
                best = 0
                for symbol in range(len(standing)):
                    best = standing[symbol] if standing[symbol] > best else best
        standing[value] = (standing[value] & -one) + one + (i << 8) + value
        best = standing[value] if standing[value] > best else best


def lag(s: Symbols) -> Estimate | None:
    """Section 6.3.8: guess the symbol a fixed distance back."""
    if len(s) < 3:
        return None
    lags = min(_LAGS, len(s) - 1)
    board = Scoreboard(s, lags)
    for start, stop in spans(0, len(s), ROUNDS):
        hits = score_sheet(_LAGS, stop - start)
        (_lag_bits if s.k == 2 else _lag_symbols)(s.values, start, stop, hits)
        if start == 0:  # Lag d makes no guess in the first d rounds.
            hits[:, : _LAGS // 8] &= np.packbits(~np.tri(_LAGS, dtype=np.bool_), axis=1)
        board.play(hits[:lags])
    return board.estimate(len(s) - 1)


def _lag_symbols(values: Bytes, start: int, stop: int, hits: Bytes) -> None:
    recent = _with_past(values, start, stop, _LAGS)
    for d, row in enumerate(hits, 1):
        record(row, recent[_LAGS:] == recent[_LAGS - d : -d])


def _lag_bits(packed: Bytes, start: int, stop: int, hits: Bytes) -> None:
    past = _LAGS // 8
    recent = _with_past(packed, start // 8, -(-stop // 8), past)
    opposite = ~recent[past:]
    for shift in range(1, 9):
        moved = (recent[:-1].astype(np.uint16) << 8 | recent[1:]) >> shift
        # Row j of `earlier` is j whole bytes further back.
        earlier = sliding_window_view(moved.astype(np.uint8), len(opposite))[::-1]
        np.bitwise_xor(earlier, opposite, out=hits[shift - 1 :: 8, : len(opposite)])


def _with_past(values: Bytes, start: int, stop: int, past: int) -> Bytes:
    """Return a range and the `past` elements before it, which are zeros at the start."""
    return values[start - past : stop] if start else np.pad(values[:stop], (past, 0))
