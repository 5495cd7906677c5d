"""Run everything on one sample, and draw the verdict."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any, ParamSpec, TypeVar

from entropy import ent, keyset, sp800_22, sp800_90b
from entropy.sample import Sample
from entropy.verdict import BYTES_TO_PASS, FALSE_FAILURE_BUDGET, Check, Verdict, judge, threshold

P = ParamSpec("P")
R = TypeVar("R")

Progress = Callable[[str, float], None]  # What is being done, and the share of it that is done.

FORMAT_VERSION = 1
NIST_BYTES = 10 << 20  # The NIST suites see this much; their memory grows with the data.


@dataclass(frozen=True)
class Report:
    """The scores of one sample. It holds none of the sample's bytes."""

    format: str
    size: int
    figures: ent.Figures
    assessment: sp800_90b.Assessment
    keys: keyset.KeySet | None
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
    data, head = sample.data, sample.data[:NIST_BYTES]
    figures = ent.figures(data)
    notes = list(sample.notes)
    if sample.uniform_part and sample.uniform_part.data:
        tested = score(sample.uniform_part, budget=budget, progress=progress)
        assessment, keys, checks = sp800_90b.assess(head), tested.keys, tested.checks
        size = tested.size
    else:
        size = len(data)
        with _Pool(progress) as pool:
            across_keys = pool.submit(keyset.examine, data, sample.key_sizes)
            suite = pool.submit(sp800_22.run, head)
            assessment = sp800_90b.assess(head, pool=pool)
            keys, key_checks = across_keys.result()
            checks = {
                "ent": ent.checks(figures, size),
                "SP 800-22": suite.result(),
                "SP 800-90B": sp800_90b.checks(assessment, len(head)),
                "keys": key_checks,
            }
    every = [check for suite in checks.values() for check in suite]
    verdict = judge(every, size, budget)
    if verdict == "inconclusive":
        notes.append(f"No fault showed, but a pass takes {BYTES_TO_PASS:,} bytes or more.")
    if len(data) < sp800_90b.RECOMMENDED_BYTES:
        notes.append("SP 800-90B is meant for 1,000,000 bytes; with fewer, min-entropy reads low.")
    if len(data) > len(head):
        notes.append(f"SP 800-22 and SP 800-90B saw only the first {len(head):,} bytes.")
    return Report(
        format=sample.format,
        size=len(data),
        figures=figures,
        assessment=assessment,
        keys=keys,
        checks=checks,
        byte_counts=tuple(sorted(ent.histogram(data).tolist(), reverse=True)),
        threshold=threshold(every, budget),
        verdict=verdict,
        notes=tuple(notes),
    )


class _Pool(Executor):
    """Two threads that report progress. More would raise the peak of memory."""

    _JOBS = 20  # The key set, SP 800-22, and nine estimators on each of two sequences.

    def __init__(self, progress: Callable[[float], None]) -> None:
        self._threads = ThreadPoolExecutor(2)
        self._progress = progress
        self._done = 0

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        future = self._threads.submit(fn, *args, **kwargs)
        future.add_done_callback(self._advance)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self._threads.shutdown(wait, cancel_futures=cancel_futures)

    def _advance(self, _: object) -> None:
        self._done += 1
        self._progress(min(1.0, self._done / self._JOBS))
