"""How predictors are scored: the race among sub-predictors, and the estimate from its hits."""

import math

import numpy as np
from numpy.typing import NDArray

from entropy._bits import Bytes
from entropy._jit import Kernel
from entropy.sp800_90b.sequence import Estimate, Symbols, bisect, upper_bound

Flags = NDArray[np.bool_]
_LAP = 128  # Rounds in which sub-predictors that are far behind are only totalled.
# Rounds played at a time. Rows whose length is a power of two would fight over the cache.
ROUNDS = 1028 * _LAP

ONES = np.array([byte.bit_count() for byte in range(256)])
_LAST_ONES = np.array([(byte ^ byte + 1).bit_length() - 1 for byte in range(256)])
_FIRST_ONES = np.array([8 - (byte ^ 255).bit_length() for byte in range(256)])


def score_sheet(players: int, rounds: int) -> Bytes:
    """Return a row of one bit per round for each sub-predictor, in whole laps."""
    return np.zeros((players, -(-rounds // _LAP) * _LAP // 8), np.uint8)


def record(row: Bytes, flags: Flags) -> None:
    """Write one flag per round into a row of a score sheet."""
    row[: -(-len(flags) // 8)] = np.packbits(flags)


class Scoreboard:
    """Follows whichever sub-predictor has been right most often."""

    def __init__(self, s: Symbols, players: int) -> None:
        self._s = s
        self._left = len(s)
        self._scores = np.zeros(players, np.int64)
        self._state = (0, 0, 0, 0)  # Leader, correct guesses, present streak, longest streak.

    def play(self, hits: Bytes, silent: Bytes | None = None) -> None:
        """Play the next rounds. A round is a miss unless it is a hit, or is marked `silent`."""
        if self._left < 8 * hits.shape[1]:
            hits[:, self._left // 8] &= 0xFF00 >> self._left % 8 & 0xFF
            hits[:, self._left // 8 + 1 :] = 0
        self._left -= 8 * hits.shape[1]
        halves = np.bitwise_count(hits.view(np.uint64))
        gains = halves[:, ::2] + halves[:, 1::2]
        if silent is None:
            silent = np.zeros(hits.shape, np.uint8)
        self._state = _race.for_bits(self._s.bits)(
            hits, silent, gains, self._scores, np.zeros_like(self._scores), *self._state
        )

    def estimate(self, rounds: int) -> Estimate:
        _, correct, _, longest = self._state
        return prediction_estimate(int(correct), rounds, int(longest), self._s.k)


@Kernel
def _race(
    hits: Bytes,
    silent: Bytes,
    gains: Bytes,
    scores: NDArray[np.int64],
    rivals: NDArray[np.int64],
    leader: int,
    correct: int,
    streak: int,
    longest: int,
) -> tuple[int, int, int, int]:
    for lap in range(gains.shape[1]):
        # Only one that could draw level within this lap needs following round by round.
        best, slips, count = scores[leader], _LAP - gains[leader, lap], 0
        for player in range(len(scores)):
            behind, gain = best - scores[player], gains[player, lap]
            if behind <= slips and behind <= gain and gain > 0:
                rivals[count] = player
                count += 1
            else:
                scores[player] += gain
        if count == 1 and rivals[0] == leader:
            scores[leader] += gains[leader, lap]
            count = 0
        for column in range(lap * _LAP // 8, (lap + 1) * _LAP // 8):
            eight = hits[leader, column]
            if count == 0 and longest >= 6 and eight != 255 and silent[leader, column] == 0:
                # No streak that lies inside these eight rounds can be a record.
                correct += ONES[eight]
                streak += _FIRST_ONES[eight]
                longest = streak if streak > longest else longest
                streak = _LAST_ONES[eight]
                longest = streak if streak > longest else longest
                continue
            for bit in range(7, -1, -1):
                hit = (hits[leader, column] >> bit) & 1
                correct += hit
                streak = (streak + hit) & -(hit | (silent[leader, column] >> bit) & 1)
                longest = streak if streak > longest else longest
                for index in range(count):
                    player = rivals[index]
                    point = (hits[player, column] >> bit) & 1
                    score = scores[player] + point
                    scores[player] = score
                    # In arithmetic, because a branch on random bits is often mispredicted.
                    takes_over = -(point & (score >= best))
                    leader += (player - leader) & takes_over
                    best += (score - best) & takes_over
    return leader, correct, streak, longest


def prediction_estimate(correct: int, rounds: int, longest: int, k: int) -> Estimate:
    """Take the higher of the hit rate's bound and the rate that the longest streak implies."""
    r = longest + 1

    def too_low(p: float) -> bool:
        """Would a run of r hits be absent more than 99 times in 100 at this hit rate?"""
        excess = 0.0  # The standard's x, less 1, which keeps its logarithm exact.
        for _ in range(66):
            excess = (1 - p) * (p * (1 + excess)) ** r * (1 + excess)
        above, below = 1 - p * (1 + excess), (1 - r * excess) * (1 - p)
        if above <= 0 or below <= 0:
            return False
        return math.log(above / below) - (rounds + 1) * math.log1p(excess) > math.log(0.99)

    overall = upper_bound(correct / rounds, rounds) if correct else 1 - 0.01 ** (1 / rounds)
    p = max(overall, 1 / k)
    if p < 1 and too_low(p):
        p = bisect(too_low, p)
    return Estimate.of(p, C=correct, r=r, N=rounds)
