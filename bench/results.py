"""The result file: raw samples, with the machine and settings that produced them."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from bench import machine
from bench.cell import Cell as Cell
from bench.errors import UsageError
from bench.plan import Plan
from bench.stats import MIN_REPLICATES

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 30
_MISFITS = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError


@dataclass
class Results:
    path: Path
    command: str
    settings: dict[str, Any]
    machine: dict[str, Any]
    started_at: str
    status: str = "incomplete"
    extras: dict[str, Any] = field(default_factory=dict)
    """Findings that are not timings, such as entropy scores, by the experiment that made them."""
    plan: Plan | None = None
    finished: list[list[int]] = field(default_factory=list)
    """Each replicate and sweep of the plan that lacks nothing."""
    remarks: list[str] = field(default_factory=list)
    """What a reader must know about how the run went."""
    _cells: dict[str, Cell] = field(default_factory=dict)

    @classmethod
    def start(cls, command: str, path: Path | None = None) -> Self:
        now = datetime.now(UTC)
        path = path or Path("bench-results", f"{command}-{now:%Y%m%d-%H%M%S}-{os.getpid()}.json")
        return cls(path, command, {}, machine.describe(), now.isoformat(timespec="seconds"))

    def cell(self, experiment: str, **params: Any) -> Cell:
        """Find or open a cell. It is part of the file once it has a run, or has been skipped."""
        return self._cells.setdefault(identity(experiment, params), Cell(experiment, params))

    @property
    def cells(self) -> list[Cell]:
        return [cell for cell in self._cells.values() if cell.has_runs]

    @property
    def skipped(self) -> list[Cell]:
        return [cell for cell in self._cells.values() if cell.skipped]

    @property
    def is_empty(self) -> bool:
        return not (self.cells or self.skipped or self.extras)

    @property
    def warnings(self) -> list[str]:
        found = list(self.remarks)
        resume = f" `bench {self.command} --resume {self.path}` adds them." if self.plan else ""
        if self.status != "complete":
            found.append(f"This run ended early, so runs are missing.{resume}")
        elif self.skipped:
            found.append(f"Cells whose network path failed its check lack runs.{resume}")
        if self.cells and max(len(cell.samples_ms.sizes) for cell in self.cells) < MIN_REPLICATES:
            found.append(
                f"Fewer than {MIN_REPLICATES} processes measured these cells, so the intervals "
                "leave out how much one process differs from the next."
            )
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
            "plan": self.plan and asdict(self.plan),
            "finished": self.finished,
            "remarks": self.remarks,
            "results": [cell.to_entry() for cell in self.cells],
            # Apart, so that every entry of the results has a run.
            "skipped": [cell.to_entry() for cell in self.skipped if not cell.has_runs],
            "extras": self.extras,
        }
        return json.dumps(document, default=str)

    def save(self) -> None:
        """Replace the file in one step, so that an interrupted save leaves the last one."""
        target = self.path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".bench-") as folder:
            draft = Path(folder, target.name)
            with draft.open("w") as file:
                print(self.to_json(), file=file, flush=True)
                os.fsync(file.fileno())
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
            cells = map(Cell.from_entry, [*document["results"], *document.get("skipped", [])])
            extras = dict(document.get("extras", {}))
            # 0.1 kept its one remark among the extras.
            remarks = [*document.get("remarks", []), *filter(None, [extras.pop("skipped", "")])]
            return cls(
                path,
                str(document["command"]),
                dict(document["settings"]),
                dict(document["machine"]),
                str(document["started_at"]),
                str(document["status"]),
                extras,
                Plan.from_json(document["plan"]) if document.get("plan") else None,
                list(document.get("finished", [])),
                list(map(str, remarks)),
                {identity(cell.experiment, cell.params): cell for cell in cells},
            )
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        except _MISFITS as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UsageError(
                f"{path} is not a result file ({cause}). Give one written by `bench ... -o FILE`."
            ) from None


def identity(experiment: str, params: dict[str, Any]) -> str:
    return json.dumps([experiment, params], sort_keys=True, default=str)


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
    if str(path) == "-":
        raise UsageError("- is not a file's name. Name a file; --json prints to standard output.")
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file. Name a file.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"cannot write {path}: {folder} is not a writable folder. Name another.")
