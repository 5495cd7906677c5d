"""Run everything on one sample, and draw the verdict."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from entropy import ent, keyset, local, predictors, repeats, sp800_22, sp800_90b
from entropy._bits import pack, spans
from entropy.sample import InputError, Sample
from entropy.sp800_22 import sequences
from entropy.store import PIECE, Data, Spool, pieces
from entropy.verdict import (
    BYTES_TO_PASS,
    FALSE_FAILURE_BUDGET,
    Check,
    Place,
    Verdict,
    judge,
    threshold,
)

Progress = Callable[[str, float], None]  # What is being done, and the share of it that is done.

FORMAT_VERSION = 1
NIST_BYTES = 10 << 20  # The NIST suites take this much as one sequence, and more in pieces.
_SEQUENCES_AT_A_TIME = 16


@dataclass(frozen=True)
class Report:
    """The scores of one sample. It holds none of the sample's bytes."""

    format: str
    size: int  # Bytes, once narrow symbols are packed.
    width: int | None  # Bits per symbol, if declared.
    figures: ent.Figures
    assessment: sp800_90b.Assessment
    keys: keyset.KeySet | None
    spreads: list[sequences.Spread]
    checks: dict[str, list[Check]]  # By suite.
    byte_counts: tuple[int, ...]  # Sorted, so that they do not say which bytes occur.
    threshold: float  # A check fails when its chance is below this.
    verdict: Verdict
    notes: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        tests = [
            {"suite": suite, **asdict(check), "outcome": check.outcome(self.threshold)}
            for suite, checks in self.checks.items()
            for check in checks
        ]
        return {
            "format": self.format,
            "bytes": self.size,
            "bits_per_symbol": self.width,
            "shannon": self.figures.entropy,
            "ideal_shannon": ent.ideal_shannon(self.size),
            "min_entropy": self.assessment.min_entropy,
            "verdict": self.verdict,
            "failed": [test["name"] for test in tests if test["outcome"] == "fail"],
            "skipped": [test["name"] for test in tests if test["outcome"] == "skipped"],
            "notes": self.notes,
            "ent": asdict(self.figures),
            "sp800_90b": asdict(self.assessment),
            "keys": asdict(self.keys) if self.keys else None,
            "sequences": [asdict(spread) for spread in self.spreads],
            "threshold": self.threshold,
            "tests": tests,
            "byte_counts": self.byte_counts,
        }


def score(
    sample: Sample | bytes,
    *,
    budget: float = FALSE_FAILURE_BUDGET,
    progress: Callable[[float], None] = lambda share: None,
) -> Report:
    """Score a sample. Ideal data fails with a chance of at most `budget`."""
    if not isinstance(sample, Sample):
        sample = Sample(bytes(sample))
    tested = sample.uniform_part or sample
    packed = _packed(tested)
    if not packed:
        raise InputError("there is not one whole byte to score; give more data")
    with _Pool(progress, len(packed)) as pool:
        found = _test(tested, packed, pool, sample.place)
        assessment, figures, shown = found.assessment, found.figures, packed
        if sample.uniform_part:  # The figures are always those of the keys as they are.
            shown = sample.data
            assessment = sp800_90b.assess(shown[:NIST_BYTES], pool=pool)
            figures = ent.figures(shown)
    every = [check for suite in found.checks.values() for check in suite]
    verdict = judge(every, len(packed), budget)

    notes = [*sample.notes, *(sample.advice if verdict == "fail" else ())]
    if verdict == "inconclusive":
        notes.append(f"No fault showed, but a pass takes {BYTES_TO_PASS:,} bytes or more.")
    elif verdict == "pass" and sample.guessed:
        verdict = "inconclusive"
    symbols = len(sample.data if (sample.width or 8) <= 8 else packed)
    if symbols < sp800_90b.RECOMMENDED_BYTES:
        notes.append(
            "SP 800-90B is meant for 1,000,000 symbols; with fewer, min-entropy reads low."
        )
    if symbols > NIST_BYTES:
        notes.append(
            f"Min-entropy is that of the first {NIST_BYTES:,} symbols. The verdict is of all."
        )
    if assessment.repeat_bits:
        notes.append(
            f"On bits, the t-tuple and LRS estimates read the first {assessment.repeat_bits:,}."
        )
    return Report(
        format=sample.format,
        size=len(shown),
        width=sample.width,
        figures=figures,
        assessment=assessment,
        keys=found.keys,
        spreads=found.spreads,
        checks=found.checks,
        byte_counts=tuple(sorted(ent.histogram(shown).tolist(), reverse=True)),
        threshold=threshold(every, budget),
        verdict=verdict,
        notes=tuple(notes),
    )


class _Findings(NamedTuple):
    figures: ent.Figures
    assessment: sp800_90b.Assessment
    keys: keyset.KeySet | None
    spreads: list[sequences.Spread]
    checks: dict[str, list[Check]]


def _packed(sample: Sample) -> Data:
    """Return the bits of all the symbols, joined into whole bytes."""
    width = sample.width or 8
    if width % 8 == 0:
        return sample.data
    size, spool = -(-width // 8), Spool()
    for piece in pieces(sample.data, PIECE // size // 8 * 8 * size):
        spool.write(pack(piece, width)[: len(piece) // size * width // 8].tobytes())
    return spool.finish()


def _test(sample: Sample, packed: Data, pool: Executor, place: Callable[[int], Place]) -> _Findings:
    # SP 800-90B takes symbols of up to 8 bits. Wider ones are taken a byte at a time.
    bits = sample.width or 8
    symbols, width = (sample.data, bits) if bits <= 8 else (packed, 8)
    head, starts = symbols[:NIST_BYTES], sequences.starts(len(packed))

    suite = pool.submit(sp800_22.run, packed[:NIST_BYTES])
    assessment = sp800_90b.assess(head, sample.width and width, pool=pool)
    across_keys = pool.submit(keyset.examine, sample)
    figures = pool.submit(ent.figures, packed)
    patches = pool.submit(local.check, packed)
    distant = pool.submit(
        lambda: repeats.search(symbols, width) if len(symbols) > len(head) else []
    )
    tallies = deque(
        pool.submit(sequences.tally, packed, starts[first:last])
        for first, last in spans(0, len(starts), _SEQUENCES_AT_A_TIME)
    )
    guesses = [
        pool.submit(predictors.play, symbols, start)
        for start in range(len(head), len(symbols), predictors.PIECE)
    ]
    # Each tally is dropped once it is added in.
    spreads, many = sequences.analyse(
        (tallies.popleft().result() for _ in range(len(tallies))), len(packed)
    )
    assessment = repeats.with_shifted(assessment, packed[: len(head) * width // 8])
    keys, key_checks = across_keys.result()

    def located(check: Check, unit: int = 8) -> Check:
        """Turn offsets in steps of `unit` bits into places in the input."""
        offsets = (at.offset * unit for at in check.places)
        size = -(-bits // 8)
        found = (bit // bits * size + bit % bits // 8 for bit in offsets)
        return replace(check, places=tuple(map(place, found)))

    later = [guess for future in guesses for guess in future.result()]
    return _Findings(
        figures.result(),
        assessment,
        keys,
        spreads,
        {
            "ent": ent.checks(figures.result(), len(packed)),
            "SP 800-22": [*suite.result(), located(many)],
            "SP 800-90B": [
                located(repeats.check(assessment, distant.result(), len(symbols), width), width),
                located(predictors.check(assessment, later, width), width),
            ],
            "blocks": [located(patches.result())],
            "keys": [
                replace(check, places=tuple(place(at.offset) for at in check.places))
                for check in key_checks
            ],
        },
    )


class _Pool(Executor):
    """Two threads that report progress. More would raise the peak of memory."""

    def __init__(self, progress: Callable[[float], None], size: int) -> None:
        self._threads = ThreadPoolExecutor(2)
        self._progress = progress
        self._done = 0
        # About 20 jobs whatever the size, and then those that take the data in pieces.
        self._jobs = 20 + len(sequences.starts(size)) // _SEQUENCES_AT_A_TIME
        self._jobs += max(0, size - NIST_BYTES) // predictors.PIECE

    def submit[**P, R](self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        future = self._threads.submit(fn, *args, **kwargs)
        future.add_done_callback(self._advance)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self._threads.shutdown(wait, cancel_futures=cancel_futures)

    def _advance(self, _: object) -> None:
        self._done += 1
        self._progress(min(1.0, self._done / self._jobs))
