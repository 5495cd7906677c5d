"""How predictors are scored: the race among sub-predictors, and the estimate from its hits."""

import math

import numpy as np
from numpy.typing import NDArray

from entropy._bits import Bytes
from entropy.sp800_90b._jit import Kernel
from entropy.sp800_90b.sequence import Estimate, Symbols, bisect, upper_bound

Flags = NDArray[np.bool_]
_LAP = 128  # Rounds in which sub-predictors that are far behind are only totalled.


def score_sheet(players: int, rounds: int) -> Bytes:
    """Return a row of one bit per round for each sub-predictor, in whole laps."""
    return np.zeros((players, -(-rounds // _LAP) * _LAP // 8), np.uint8)


def record(row: Bytes, flags: Flags) -> None:
    """Write one flag per round into a row of a score sheet."""
    row[: -(-len(flags) // 8)] = np.packbits(flags, bitorder="little")


class Scoreboard:
    """Follows whichever sub-predictor has been right most often."""

    def __init__(self, s: Symbols, players: int) -> None:
        self._s = s
        self._scores = np.zeros(players, np.int64)
        self._state = (0, 0, 0, 0)  # Leader, correct guesses, present streak, longest streak.

    def play(self, hits: Bytes, misses: Bytes | None = None) -> None:
        """Play the next rounds. Unless `misses` says otherwise, all that is no hit is a miss."""
        halves = np.bitwise_count(hits.view(np.uint64))
        gains = np.ascontiguousarray((halves[:, ::2] + halves[:, 1::2]).T)
        rivals = np.zeros_like(self._scores)
        self._state = _race.for_bits(self._s.bits)(
            hits, ~hits if misses is None else misses, gains, self._scores, rivals, *self._state
        )

    def estimate(self, rounds: int) -> Estimate:
        _, correct, _, longest = self._state
        return prediction_estimate(correct, rounds, longest, self._s.k)


@Kernel
def _race(
    hits: Bytes,
    misses: Bytes,
    gains: Bytes,
    scores: NDArray[np.int64],
    rivals: NDArray[np.int64],
    leader: int,
    correct: int,
    streak: int,
    longest: int,
) -> tuple[int, int, int, int]:
    for lap in range(len(gains)):
        # Only one that could draw level within this lap needs following round by round.
        best, slips, count = scores[leader], _LAP - gains[lap, leader], 0
        for player in range(len(scores)):
            behind, gain = best - scores[player], gains[lap, player]
            if behind <= slips and behind <= gain and gain > 0:
                rivals[count] = player
                count += 1
            else:
                scores[player] += gain
        if count == 1 and rivals[0] == leader:
            scores[leader] += gains[lap, leader]
            count = 0
        for turn in range(lap * _LAP, lap * _LAP + _LAP):
            column, bit = turn >> 3, turn & 7
            hit = (hits[leader, column] >> bit) & 1
            correct += hit
            streak = (streak + hit) & (((misses[leader, column] >> bit) & 1) - 1)
            longest = streak if streak > longest else longest
            for index in range(count):
                player = rivals[index]
                point = (hits[player, column] >> bit) & 1
                score = scores[player] + point
                scores[player] = score
                # In arithmetic, because a branch on random bits is mispredicted half the time.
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
