"""The result file: raw samples, with the machine and settings that produced them."""

import argparse
import json
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from bench import machine
from bench.errors import UsageError

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 30
_MISFITS = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError


@dataclass
class Cell:
    """The runs of one experiment at one choice of parameters."""

    experiment: str
    params: dict[str, Any]
    samples_ms: list[float] = field(default_factory=list)
    series: dict[str, list[float]] = field(default_factory=dict)
    """Other measures taken in each run, named with their unit, such as `server_cpu_ms`."""
    errors: list[str] = field(default_factory=list)
    """Why each failed run failed."""
    info: dict[str, Any] = field(default_factory=dict)
    """Facts that hold for the whole cell but do not identify it, such as the path check."""

    def add(self, elapsed_ms: float, **measures: float) -> None:
        self.samples_ms.append(round(elapsed_ms, 6))
        self.record(**measures)

    def record(self, **measures: float) -> None:
        for name, value in measures.items():
            self.series.setdefault(name, []).append(round(value, 6))

    def fail(self, reason: str, after_ms: float | None = None) -> None:
        self.errors.append(reason)
        if after_ms is not None:
            self.record(failed_after_ms=after_ms)

    @property
    def failures(self) -> int:
        return len(self.errors)

    @property
    def label(self) -> str:
        """The experiment and its parameters, leaving out those that are off."""
        params = (f"{name}={value}" for name, value in self.params.items() if value)
        return " ".join([self.experiment, *params])

    def to_entry(self) -> dict[str, Any]:
        return {
            "experiment": self.experiment,
            **self.params,
            **self.info,
            "parameters": list(self.params),
            "samples_ms": self.samples_ms,
            "series": self.series,
            "failures": self.failures,
            "errors": self.errors,
        }

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> Self:
        info = dict(entry)
        del info["failures"]
        return cls(
            experiment=str(info.pop("experiment")),
            params={name: info.pop(name) for name in info.pop("parameters")},
            samples_ms=_numbers(info.pop("samples_ms")),
            series={name: _numbers(values) for name, values in info.pop("series").items()},
            errors=[str(error) for error in info.pop("errors")],
            info=info,
        )


def _numbers(values: list[Any]) -> list[float]:
    if not all(map(math.isfinite, values)):
        raise ValueError("a sample is not a finite number")
    return list(values)


@dataclass
class Results:
    path: Path
    command: str
    settings: dict[str, Any]
    machine: dict[str, Any]
    started_at: str
    status: str = "incomplete"
    _cells: list[Cell] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    """Findings that are not timings, such as entropy scores."""

    @classmethod
    def start(cls, args: argparse.Namespace) -> Self:
        now = datetime.now(UTC)
        name = f"{args.command}-{now:%Y%m%d-%H%M%S}-{os.getpid()}.json"
        path = args.output or Path("bench-results", name)
        check_writable(path)
        settings = {k: v for k, v in vars(args).items() if k not in ("command", "json", "output")}
        started_at = now.isoformat(timespec="seconds")
        return cls(path, args.command, settings, machine.describe(), started_at)

    def cell(self, experiment: str, **params: Any) -> Cell:
        """Open a cell. It is part of the file from its first sample or failure."""
        self._cells.append(Cell(experiment, params))
        return self._cells[-1]

    @property
    def cells(self) -> list[Cell]:
        return [cell for cell in self._cells if cell.samples_ms or cell.errors]

    @property
    def warnings(self) -> list[str]:
        found = []
        if self.status != "complete":
            found.append("This run ended early: cells are missing, and the last may lack runs.")
        if (load := self.machine.get("load_average", 0)) > self.machine.get("cores", 1):
            found.append(
                f"The machine was busy when this run began (load average {load}). "
                "For figures to quote, run it again alone."
            )
        return found

    def to_json(self) -> str:
        document = {
            "format_version": FORMAT_VERSION,
            "command": self.command,
            "status": self.status,
            "started_at": self.started_at,
            "machine": self.machine,
            "settings": self.settings,
            "results": [cell.to_entry() for cell in self.cells],
            "extras": self.extras,
        }
        return json.dumps(document, default=str)

    def save(self) -> None:
        """Replace the file in one step, so that an interrupted save leaves the last one."""
        target = self.path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".bench-") as folder:
            draft = Path(folder, target.name)
            draft.write_text(self.to_json() + "\n")
            draft.replace(target)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                raw = file.read(MAX_FILE_BYTES + 1)
            if len(raw) > MAX_FILE_BYTES:
                raise UsageError(f"{path} is over the limit of 1 GiB for a result file")
            document = json.loads(raw)
            if (version := document["format_version"]) != FORMAT_VERSION:
                raise UsageError(
                    f"{path} has format version {version!r}, and this bench reads version "
                    f"{FORMAT_VERSION}. Use the release of bench that wrote it."
                )
            return cls(
                path,
                str(document["command"]),
                dict(document["settings"]),
                dict(document["machine"]),
                str(document["started_at"]),
                str(document["status"]),
                [Cell.from_entry(entry) for entry in document["results"]],
                dict(document.get("extras", {})),
            )
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        except _MISFITS as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UsageError(
                f"{path} is not a result file ({cause}). Give one written by `bench ... -o FILE`."
            ) from None


@contextmanager
def loaded(*paths: Path) -> Iterator[list[Results]]:
    """Each experiment has fields of its own, so a wrong one shows only when it is used."""
    runs = list(map(Results.load, paths))
    try:
        yield runs
    except _MISFITS as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else f"has a wrong value ({error})"
        names = " or ".join(map(str, paths))
        raise UsageError(f"{names} {cause}. Give the file as bench wrote it.") from error


def check_writable(path: Path) -> None:
    """Refuse a bad output path now, rather than after the work."""
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file. Name a file.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"cannot write {path}: {folder} is not a writable folder. Name another.")
