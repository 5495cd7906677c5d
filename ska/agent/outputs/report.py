"""What the agent leaves on disk about its outputs, for `ska status` and `ska agent --close`."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ska.agent import folder as stored
from ska.agent.folder import REPORT, SPARE_REPORT, Folder
from ska.agent.kinds import WORDS
from ska.agent.links import uptime
from ska.agent.outputs.settings import Settings
from ska.common.documents import Json
from ska.errors import StorageError


class Row(NamedTuple):
    kind: str
    name: str
    peer: str
    public_key: str
    period: float
    installed_at: float | None = None
    """When the latest real key went in, in seconds since the boot."""
    closed: bool = True
    """Whether a random key has gone in since."""
    in_use: bool = False
    problem: str = ""

    @property
    def who(self) -> str:
        return self.peer or self.public_key

    @property
    def slack(self) -> float:
        """How long a key may be overdue before it counts as stale."""
        return max(2, self.period / 8)

    def state(self, now: float) -> str:
        if self.installed_at is None:
            return "waiting"
        overdue = now > self.installed_at + self.period + self.slack
        return "stale" if self.closed or overdue else "fresh"

    def key_age(self, now: float) -> float | None:
        return None if self.closed or self.installed_at is None else now - self.installed_at


class Report(NamedTuple):
    outputs: Sequence[Settings]
    """All that may hold a key."""
    rows: Sequence[Row]
    stopped: bool
    """Whether every tunnel was closed when the agent ended."""


def save(folder: Folder, report: Report, *, spare: bool = False) -> None:
    data = {"stopped": report.stopped, "tunnels": [row._asdict() for row in report.rows]}
    data["outputs"] = msgspec.json.decode(msgspec.json.encode(report.outputs))
    with folder.locked() as locked:
        stored.save(locked, dict.fromkeys([SPARE_REPORT, REPORT] if spare else [REPORT], data))


def load(folder: Folder, name: str = REPORT) -> Report | None:
    def decode(data: Json) -> Report:
        try:
            outputs = msgspec.convert(data["outputs"], list[Settings])
            rows = [msgspec.convert(Row(**row)[:], Row) for row in data["tunnels"]]
        except msgspec.ValidationError as error:
            raise ValueError from error
        if not all(each.name.isprintable() for each in outputs):
            raise ValueError("not an output")
        return Report(outputs, list(map(_checked, rows)), data["stopped"])

    return folder.load(name, decode)


def _checked(row: Row) -> Row:
    times = [row.period] if row.installed_at is None else [row.period, row.installed_at]
    if not (
        row.kind in WORDS
        and (row.name + row.who).isprintable()
        and all(0 <= t < 1 << 63 for t in times)
    ):
        raise ValueError("not a tunnel")
    return row


def describe(home: str) -> dict[str, list[dict[str, object]]]:
    """The rows of `ska status`, by kind. If they cannot be read, `Folder.problems` says why."""
    folder = Folder(home)
    try:
        report = load(folder)
    except StorageError:
        report = None
    if report is None:
        return {}
    now, ended = uptime(), ""
    if report.stopped:
        ended = "the agent is not running"
    elif not folder.is_claimed():
        ended = "the agent was killed; start it, or run `ska agent --close`"
    tables: dict[str, list[dict[str, object]]] = {}
    for row in report.rows:
        (name, in_use), age, state = WORDS[row.kind], row.key_age(now), row.state(now)
        overdue = "no new key has come in time; see the agent's log" if state == "stale" else None
        tables.setdefault(row.kind, []).append(
            {
                name: row.name,
                "peer": row.who,
                "state": "stale" if ended else state,
                "key_age": None if age is None or age < 0 else int(age),
                in_use: row.in_use,
                "problem": ended or row.problem or overdue,
            }
        )
    return tables
