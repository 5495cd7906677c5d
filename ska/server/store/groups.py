"""Which groups may link, and for how long. A group allows itself unless a rule denies it."""

from collections import Counter
from typing import NamedTuple

from ska.server.store import tables
from ska.server.store.rows import REVOKED, RuleRow
from ska.server.store.tables import RULES, Rows, Session

MAX_GROUPS = 256
"""For each device."""


class Permission(NamedTuple):
    allowed: bool
    lifetime: int
    """The shortest that any group of either device sets, or 0."""


class Groups:
    def __init__(self, session: Session) -> None:
        self.rules = Rows(session, RULES)
        self._cursor = session.cursor

    def between(self, ours: frozenset[str], theirs: frozenset[str]) -> Permission:
        if not (ours and theirs):
            return Permission(False, 0)
        named = list(ours | theirs)
        marks = tables.marks(named)
        found = self.rules.survey(f"one IN ({marks}) AND other IN ({marks})", *named, *named)
        if not all(each.sound for each in found):
            raise self.rules.damaged()
        rules = {(group, group): True for group in ours & theirs}
        rules |= {(row.one, row.other): bool(row.allowed) for row, _, _ in found}
        allowed = any(
            yes and ((one in ours and other in theirs) or (other in ours and one in theirs))
            for (one, other), yes in rules.items()
        )
        return Permission(
            allowed, min((row.lifetime for row, _, _ in found if row.lifetime), default=0)
        )

    def rule(self, one: str, other: str) -> RuleRow | None:
        """Return None for a damaged one."""
        one, other = sorted((one, other))
        for row, sound, _ in self.rules.survey("one = ? AND other = ?", one, other):
            return row if sound else None
        return RuleRow(one, other, int(one == other), 0, 0)

    def put(self, row: RuleRow) -> None:
        """Rules are never deleted, so that a restore cannot bring back one that was undone."""
        self.rules.remove(row)
        self.rules.add(row)

    def sizes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for names, count in self._cursor.query(
            f"SELECT group_names, COUNT(*) FROM devices WHERE status <> '{REVOKED}'"
            " AND uses IS NULL GROUP BY group_names"
        ):
            sizes.update(dict.fromkeys(str(names).split(), count))
        return sizes
