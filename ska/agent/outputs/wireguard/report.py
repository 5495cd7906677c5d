"""What the agent leaves on disk about its tunnels, for `ska status` and `ska agent --close`."""

from base64 import b64decode
from collections.abc import Sequence
from typing import NamedTuple

from ska.agent import folder as stored
from ska.agent.folder import REPORT, SPARE_REPORT, Folder
from ska.agent.links import uptime
from ska.common.documents import Json
from ska.errors import StorageError


class Row(NamedTuple):
    interface: str
    peer: str
    public_key: str
    period: float
    installed_at: float | None = None
    """When the latest real key went in, in seconds since the boot."""
    closed: bool = True
    """Whether a random key has gone in since."""
    handshake: bool = False
    problem: str = ""

    def state(self, now: float) -> str:
        if self.installed_at is None:
            return "waiting"
        overdue = now > self.installed_at + self.period + max(2, self.period / 8)
        return "stale" if self.closed or overdue else "fresh"

    def key_age(self, now: float) -> float | None:
        return None if self.closed or self.installed_at is None else now - self.installed_at


class Report(NamedTuple):
    rows: Sequence[Row]
    stopped: bool
    """Whether every tunnel was closed when the agent ended."""


def save(folder: Folder, report: Report, *, spare: bool = False) -> None:
    data = {"stopped": report.stopped, "tunnels": [row._asdict() for row in report.rows]}
    with folder.locked() as locked:
        stored.save(locked, dict.fromkeys([SPARE_REPORT, REPORT] if spare else [REPORT], data))


def load(folder: Folder, name: str = REPORT) -> Report | None:
    def decode(data: Json) -> Report:
        return Report([_checked(Row(**row)) for row in data["tunnels"]], data["stopped"])

    return folder.load(name, decode)


def _checked(row: Row) -> Row:
    b64decode(row.public_key, validate=True)
    times = [row.period] if row.installed_at is None else [row.period, row.installed_at]
    if not ((row.interface + row.peer).isprintable() and all(0 <= t < 1 << 63 for t in times)):
        raise ValueError("not a tunnel")
    return row._replace(handshake=bool(row.handshake), problem=str(row.problem))


def describe(home: str) -> list[dict[str, object]]:
    """The rows of `ska status`. If they cannot be read, `Folder.problems` says why."""
    folder = Folder(home)
    try:
        report = load(folder)
    except StorageError:
        report = None
    if report is None:
        return []
    now, ended = uptime(), ""
    if report.stopped:
        ended = "the agent is not running"
    elif not folder.is_claimed():
        ended = "the agent was killed; start it, or run `ska agent --close`"
    return [
        {
            "interface": row.interface,
            "peer": row.peer,
            "state": "stale" if ended else row.state(now),
            "key_age": None if (age := row.key_age(now)) is None or age < 0 else int(age),
            "handshake": row.handshake,
            "problem": ended or row.problem or None,
        }
        for row in report.rows
    ]
