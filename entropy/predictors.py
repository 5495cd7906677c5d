"""The test of how often SP 800-90B's predictors guess right.

Their estimates are lower bounds with no known distribution, so the counts are tested instead.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from entropy import sp800_90b, tails
from entropy.sp800_90b import TITLES, Assessment, Estimate, Symbols
from entropy.store import Data
from entropy.verdict import Check, Place

PIECE = 4 << 20
_NAME = "Predictors"
# LZ78Y learns from a subset of MultiMMC's contexts, so it is not worth its time here.
_ON_PIECES = (sp800_90b.multi_mcw, sp800_90b.lag, sp800_90b.multi_mmc)


class Guesses(NamedTuple):
    predictor: str
    correct: int
    rounds: int
    offset: int | None = None


def play(data: Data, start: int) -> list[Guesses]:
    """Run the predictors on a piece of the data that the assessment did not read."""
    symbols = Symbols.literal(data[start : start + PIECE])
    if symbols.k == 1:
        return []  # Every other test fails on it, and in less time.
    return _guesses({predictor.__name__: predictor(symbols) for predictor in _ON_PIECES}, start)


def check(head: Assessment, later: Sequence[Guesses], width: int) -> Check:
    """Test the guesses at symbols of `width` bits: in each piece, and in all together."""
    games = [*_guesses(head.literal, 0 if later else None), *later]
    if not games:
        return Check(_NAME, detail="needs 3 unequal bytes")
    for name in {game.predictor for game in later}:
        own = [game for game in games if game.predictor == name]
        games.append(Guesses(name, sum(g.correct for g in own), sum(g.rounds for g in own)))
    # However a guess at an ideal symbol is made, it is right with the same chance.
    odds = [(game, 2.0**-width) for game in games]
    if head.width == width:
        odds += [(game, 0.5) for game in _guesses(head.bitstring, None)]
    bounds = [
        tails.binomial_bound(game.correct, game.rounds, p) if game.correct > game.rounds * p else 1
        for game, p in odds
    ]
    chance, (worst, _) = tails.any_of(bounds), odds[bounds.index(min(bounds))]
    if chance == 1:
        return Check(_NAME, 1.0)
    places = () if worst.offset is None else (Place(worst.offset),)
    return Check(_NAME, chance, detail=f"worst: {TITLES[worst.predictor]}", places=places)


def _guesses(estimates: Mapping[str, Estimate | None], offset: int | None) -> list[Guesses]:
    return [
        Guesses(name, estimate.counts["C"], estimate.counts["N"], offset)
        for name, estimate in estimates.items()
        if estimate and "C" in estimate.counts
    ]
