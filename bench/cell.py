"""The raw samples of one cell, and which replicate took each."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

STAND_IN_MARK = "†"
_USUAL = {"profile": "default", "vault": "embedded"}


class Samples(list[float]):
    """Values in order of replicate, where `sizes[n]` of them come from replicate `n`."""

    def __init__(self, values: Iterable[float] = (), sizes: Iterable[int] | None = None) -> None:
        super().__init__(values)
        self.sizes = [len(self)] if sizes is None else list(sizes)

    def add(self, value: float, replicate: int) -> None:
        self.sizes += [0] * (replicate + 1 - len(self.sizes))
        self.insert(sum(self.sizes[: replicate + 1]), value)
        self.sizes[replicate] += 1

    def by_replicate(self) -> dict[int, list[float]]:
        bounds = itertools.pairwise([0, *itertools.accumulate(self.sizes)])
        return {n: self[start:end] for n, (start, end) in enumerate(bounds) if start < end}

    def map(self, function: Callable[..., float], *others: Iterable[float]) -> Samples:
        """Derive a measure from this one, and from `others` of the same runs."""
        return Samples(map(function, self, *others, strict=True), self.sizes)


@dataclass
class Cell:
    """The runs of one experiment at one choice of parameters."""

    experiment: str
    params: dict[str, Any]
    samples_ms: Samples = field(default_factory=Samples)
    series: dict[str, Samples] = field(default_factory=dict)
    """Other measures taken in each run, named with their unit, such as `server_cpu_ms`."""
    errors: list[str] = field(default_factory=list)
    """Why each failed run failed."""
    info: dict[str, Any] = field(default_factory=dict)
    """Facts that hold for the whole cell but do not identify it, such as the path's check."""
    stand_in: str | None = None
    """What is not real about the contender, if anything."""
    turns: dict[int, int] = field(default_factory=dict)
    """How many turns each replicate has given the cell."""
    skipped: dict[int, str] = field(default_factory=dict)
    """Why some replicates left it out."""
    replicate: int = field(default=0, compare=False)
    """The replicate that is adding samples."""

    def add(self, elapsed_ms: float, **measures: float) -> None:
        self.samples_ms.add(round(elapsed_ms, 6), self.replicate)
        self.record(**measures)

    def record(self, **measures: float) -> None:
        for name, value in measures.items():
            self.series.setdefault(name, Samples()).add(round(value, 6), self.replicate)

    def fail(self, reason: str, after_ms: float | None = None) -> None:
        self.errors.append(reason)
        if after_ms is not None:
            self.record(failed_after_ms=after_ms)

    def fact(self, name: str) -> Any:
        """A parameter or other fact, or None."""
        return self.params.get(name, self.info.get(name))

    @property
    def failures(self) -> int:
        return len(self.errors)

    @property
    def has_runs(self) -> bool:
        return bool(self.samples_ms or self.errors)

    @property
    def label(self) -> str:
        """The experiment and its parameters, leaving out those that are off or as usual."""
        shown = {name: value for name, value in self.params.items() if value}
        params = (f"{name}={value}" for name, value in shown.items() if _USUAL.get(name) != value)
        return " ".join([self.experiment, *params]) + (STAND_IN_MARK if self.stand_in else "")

    def to_entry(self) -> dict[str, Any]:
        return {
            "experiment": self.experiment,
            **self.params,
            **self.info,
            "stand_in": self.stand_in,
            "parameters": list(self.params),
            "samples_ms": self.samples_ms,
            "series": self.series,
            "failures": self.failures,
            "errors": self.errors,
            "replicates": {
                "samples_ms": self.samples_ms.sizes,
                "series": {name: values.sizes for name, values in self.series.items()},
                "turns": self.turns,
                "skipped": self.skipped,
            },
        }

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> Self:
        info = dict(entry)
        del info["failures"]
        # Files of 0.1 have no replicates, and only a flag for their one kind of stand-in.
        by = info.pop("replicates", {})
        padded = "Ed25519, padded to that signature's size." if info.get("size_only") else None
        stand_in = info.pop("stand_in", None) or padded
        return cls(
            experiment=str(info.pop("experiment")),
            params={name: info.pop(name) for name in info.pop("parameters")},
            samples_ms=_samples(info.pop("samples_ms"), by.get("samples_ms")),
            series={
                name: _samples(values, by.get("series", {}).get(name))
                for name, values in info.pop("series").items()
            },
            errors=[str(error) for error in info.pop("errors")],
            info=info,
            stand_in=stand_in and str(stand_in),
            turns={int(n): int(count) for n, count in by.get("turns", {}).items()},
            skipped={int(n): str(reason) for n, reason in by.get("skipped", {}).items()},
        )


def _samples(values: list[Any], sizes: list[int] | None) -> Samples:
    if not all(map(math.isfinite, values)):
        raise ValueError("a sample is not a finite number")
    if sizes is not None and (sum(sizes) != len(values) or min(sizes, default=0) < 0):
        raise ValueError("the samples do not add up to those of the replicates")
    return Samples(values, sizes)
