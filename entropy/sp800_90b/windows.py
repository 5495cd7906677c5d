"""Predictors that look at recent symbols: sections 6.3.7 and 6.3.8."""

import numpy as np
from numpy.typing import NDArray

from entropy._bits import Bytes
from entropy.sp800_90b._jit import Kernel
from entropy.sp800_90b.scoreboard import Flags, Scoreboard, record, score_sheet
from entropy.sp800_90b.sequence import Estimate, Symbols

_WINDOWS = (63, 255, 1023, 4095)
_LAGS = 128
_ROUNDS = 1 << 18  # Played at a time; whole laps of the scoreboard.


def multi_mcw(s: Symbols) -> Estimate | None:
    """Section 6.3.7: guess the commonest symbol in a window."""
    if len(s) <= _WINDOWS[-1]:
        return None
    values, hits = s.values, score_sheet(len(_WINDOWS), len(s))
    for row, window in zip(hits, _WINDOWS, strict=True):
        right = np.zeros(len(s), np.bool_)
        if s.k == 2:
            _majority_hits.for_bits(s.bits)(values, window, right)
        else:
            _window_hits.for_bits(s.bits)(values, window, np.zeros(s.k, np.int64), right)
        record(row, right)
    board = Scoreboard(s, len(_WINDOWS))
    board.play(hits)
    return board.estimate(len(s) - _WINDOWS[0])


@Kernel
def _majority_hits(bits: Bytes, window: int, right: Flags) -> None:
    ones = 0
    for i in range(len(bits)):
        if i >= window:
            right[i] = (2 * ones > window) == bits[i]  # An odd number of bits has no tie.
            ones -= bits[i - window]
        ones += bits[i]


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
    values, lags = s.values, range(1, min(_LAGS, len(s) - 1) + 1)
    board = Scoreboard(s, len(lags))
    for start in range(0, len(s), _ROUNDS):
        stop = min(start + _ROUNDS, len(s))
        right, hits = np.zeros(stop - start, np.bool_), score_sheet(len(lags), stop - start)
        for row, d in zip(hits, lags, strict=True):
            first = max(start, d)
            right[: first - start] = False
            np.equal(values[first:stop], values[first - d : stop - d], out=right[first - start :])
            record(row, right)
        board.play(hits)
    return board.estimate(len(s) - 1)
