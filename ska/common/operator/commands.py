"""`Operator`: what `ska.server.Server` and `ska.Admin` can both do."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from ska.common.files import StrPath
from ska.common.operator.desk import Desk
from ska.common.operator.tunnels import Tunnel, pair_up
from ska.errors import InputError, Malformed, SkaError
from ska.protocol import admin, names
from ska.protocol.admin import Changed, DeviceInfo, Event, GroupInfo, Order, Role, TokenInfo

if TYPE_CHECKING:
    from ska.common.operator.authority import Authority
    from ska.common.operator.inviting import Made

STATUSES = "invited", "expired", "active", "suspended", "revoked", "waiting", "damaged"
MAX_USES = 1_000_000
MAX_SECONDS = 3650 * 86_400
_PAGE = 500
_MEMBERS_AT_ONCE = 400
# Between two batches, for the calls that wait for the store.
_TURN_SECONDS = 0.02


class Invited(NamedTuple):
    name: str
    file: str
    expires_at: int


class Token(NamedTuple):
    id: str
    prefix: str
    file: str
    uses: int
    expires_at: int


class Operator:
    """A method that changes something returns what it changed: nothing, if all was so already."""

    def __init__(self, desk: Desk, authority: StrPath | None, passphrase: str | None) -> None:
        self._desk = desk
        self._authority_options = authority, passphrase
        self._authority: Authority | None = None

    @property
    def authority(self) -> Authority:
        from ska.common.operator.authority import Authority

        self._authority = self._authority or Authority(self._desk, *self._authority_options)
        return self._authority

    def invite(
        self,
        name: str,
        file: StrPath | BinaryIO,
        *,
        scheme: str | None = None,
        groups: Iterable[str] = (),
        role: str | None = None,
        prefix: str | None = None,
        replace: bool = False,
    ) -> Invited:
        return self.invite_many(
            {name: file}, scheme=scheme, groups=groups, role=role, prefix=prefix, replace=replace
        )[0]

    def invite_many(
        self,
        files: Mapping[str, StrPath | BinaryIO],
        *,
        scheme: str | None = None,
        groups: Iterable[str] = (),
        role: str | None = None,
        prefix: str | None = None,
        replace: bool = False,
    ) -> list[Invited]:
        """Write an invite for each name to its path or stream."""
        targets: dict[str, StrPath | BinaryIO] = {}
        for typed, target in files.items():
            if (name := names.normalise(typed)) in targets:
                raise InputError(
                    f"{name} is named twice, as case makes no difference; name it once"
                )
            targets[name] = target
        prefix = None if prefix is None else _prefix(prefix)
        order = Order(_scheme(scheme), _groups(groups), _role(role), prefix, replace)
        made = self._write(order, targets)
        return [Invited(name, _shown(targets[name]), expires) for name, _, expires in made]

    def token(
        self,
        prefix: str,
        file: StrPath | BinaryIO,
        *,
        uses: int,
        expires: int = 30 * 86_400,
        groups: Iterable[str] = (),
        scheme: str | None = None,
        silence: int | None = None,
    ) -> Token:
        """Write a reusable invite. `expires` and `silence` are in seconds."""
        if not 1 <= uses <= MAX_USES:
            raise InputError(f"a token cannot have {uses} uses; give it 1 to {MAX_USES}")
        prefix = names.normalise(prefix, "prefix of a")
        order = Order(_scheme(scheme), _groups(groups), uses=uses, lifetime=_seconds(expires))
        order = order._replace(silence=0 if silence is None else _seconds(silence))
        [made] = self._write(order, {prefix: file})
        return Token(names.token_id(made.id), prefix, _shown(file), uses, made.expires)

    def tokens(self) -> list[TokenInfo]:
        found: list[TokenInfo] = []
        after = ""
        while True:
            page = self._desk.ask(admin.ListTokens(after), admin.TokenPage)
            found += page.tokens
            if not (after := page.last):
                return found

    def revoke_token(self, token: str) -> list[str]:
        """Revoke a token by its id, or all with a prefix. Their devices stay."""
        return self._change(admin.RevokeToken(names.normalise(token, "token's id or prefix of a")))

    def revoke(self, name: str, *, force: bool = False) -> list[str]:
        """Refuse a device, or its invite, from now on. The last admin goes only by `force`."""
        return self._change(admin.Revoke(names.normalise(name), force))

    def confirm(self, wanted: Iterable[str] | None = None) -> list[str]:
        """Admit the named suspended or waiting devices, all or none, and end a halt.

        Without names, admit every one that needs no confirming by name.
        """
        if wanted is not None:
            return self._change(admin.Confirm(tuple(map(_request, _several(wanted)))))
        admitted: list[str] = []
        while len(batch := self._change(admin.Confirm(None))) == admin.CONFIRMED_AT_ONCE:
            admitted += batch
            time.sleep(_TURN_SECONDS)
        return sorted(admitted + batch)

    def group_add(self, group: str, devices: Iterable[str]) -> list[str]:
        return self._set_members(_group(group), _devices(devices), present=True)

    def group_remove(self, group: str, devices: Iterable[str]) -> list[str]:
        return self._set_members(_group(group), _devices(devices), present=False)

    def group_allow(self, one: str, other: str) -> list[str]:
        return self._change(admin.SetRule(_group(one), _group(other), allowed=True))

    def group_deny(self, one: str, other: str) -> list[str]:
        return self._change(admin.SetRule(_group(one), _group(other), allowed=False))

    def group_lifetime(self, group: str, seconds: int | None) -> list[str]:
        """Give the links of a group's members a shorter life; None gives them the server's."""
        return self._change(
            admin.SetLifetime(_group(group), 0 if seconds is None else _seconds(seconds))
        )

    def groups(self) -> list[GroupInfo]:
        return list(self._desk.ask(admin.ListGroups(), admin.Groups).groups)

    def devices(
        self,
        *,
        prefix: str = "",
        status: str | None = None,
        group: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[DeviceInfo]:
        """List by name. A page has `limit` names, and the next starts `after` its last."""
        return list(
            self.each_device(prefix=prefix, status=status, group=group, after=after, limit=limit)
        )

    def each_device(
        self,
        *,
        prefix: str = "",
        status: str | None = None,
        group: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> Iterator[DeviceInfo]:
        """`devices`, without holding them all in memory."""
        if status and status not in STATUSES:
            raise InputError(f"no device has that status; choose from {', '.join(STATUSES)}")
        start, left = names.normalise(after) if after else "", 2**62 if limit is None else limit
        filters = _prefix(prefix), status or "", _group(group) if group else ""
        while left > 0:
            page = self._desk.ask(
                admin.ListDevices(start, min(left, _PAGE), *filters), admin.DevicePage
            )
            yield from page.devices
            left -= len({each.name for each in page.devices})
            if not (start := page.last):
                return

    def tunnels(self) -> list[Tunnel]:
        reports: list[admin.Report] = []
        request = admin.ListReports(b"", "")
        while page := self._desk.ask(request, admin.Reports).reports:
            reports += page
            request = admin.ListReports(page[-1].device_id, page[-1].peer)
        return pair_up(reports)

    def is_halted(self) -> bool:
        """Whether the store went back in time, so that the server waits for `confirm`."""
        return self._desk.ask(admin.Survey(), admin.Standing).halted

    def audit(self, last: int = 1000, device: str | None = None) -> list[Event]:
        """Return the latest events, oldest first."""
        return list(self.each_event(last, device))

    def each_event(self, last: int | None = None, device: str | None = None) -> Iterator[Event]:
        """`audit`, without holding them all in memory."""
        return (event for _, event in _events(self._desk, 0, last, device))

    def news(self, device: str | None = None) -> News:
        """Start following the audit log from now."""
        return News(self._desk, device)

    def _change(self, request: object) -> list[str]:
        return list(self._desk.ask(request, Changed).names)

    def _set_members(self, group: str, devices: tuple[str, ...], *, present: bool) -> list[str]:
        changed = self._change(admin.SetMembers(group, devices[:_MEMBERS_AT_ONCE], present))
        for done in range(_MEMBERS_AT_ONCE, len(devices), _MEMBERS_AT_ONCE):
            time.sleep(_TURN_SECONDS)
            batch = devices[done : done + _MEMBERS_AT_ONCE]
            try:
                changed += self._change(admin.SetMembers(group, batch, present))
            except SkaError as error:
                error.args = (f"the names before {batch[0]} are done; for the rest: {error}",)
                raise
        return changed

    def _write(self, order: Order, targets: Mapping[str, StrPath | BinaryIO]) -> list[Made]:
        from ska.common.operator.inviting import Inviter

        with self._desk.inviting():
            return Inviter(self._desk, self.authority, order).run(targets)


class News:
    def __init__(self, desk: Desk, device: str | None) -> None:
        self._desk, self._device = desk, device
        self._started = desk.ask(admin.Survey(), admin.Standing).now
        # On PostgreSQL, an event may commit after one with a higher id, so gaps are read again.
        self._cursors = deque([max((at for at, _ in _events(desk, 0, 1, None)), default=0)], 15)
        self._seen: set[int] = set()

    def earlier(self, last: int | None) -> Iterator[Event]:
        """Yield the latest events that `read` will not. Call it before that."""
        found = _events(self._desk, 0, last, self._device)
        return (event for at, event in found if at <= self._cursors[0])

    def read(self) -> Iterator[Event]:
        """Yield the events that are new since the last read."""
        latest = self._cursors[-1]
        for at, event in _events(self._desk, self._cursors[0], None, self._device):
            latest = max(latest, at)
            # A restore numbers old events anew.
            if at not in self._seen and event.at >= self._started - 86_400:
                self._seen.add(at)
                yield event
        self._cursors.append(latest)
        settled = self._cursors[0]
        while settled + 1 in self._seen:
            settled += 1
        self._cursors = deque((max(each, settled) for each in self._cursors), self._cursors.maxlen)
        self._seen = {at for at in self._seen if at > settled}


def _events(
    desk: Desk, after: int, last: int | None, device: str | None
) -> Iterator[tuple[int, Event]]:
    request = admin.ListEvents(after, last, names.normalise(device) if device else "")
    while (page := desk.ask(request, admin.EventPage)).ids:
        yield from zip(page.ids, page.events, strict=True)
        request = request._replace(after=page.ids[-1], last=None)


def _several(values: Iterable[str]) -> Iterable[str]:
    return [values] if isinstance(values, str) else values


def _devices(typed: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(names.normalise, _several(typed))))


def _group(typed: str) -> str:
    return names.normalise(typed, "group")


def _groups(typed: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(map(_group, _several(typed)))))


def _scheme(typed: str | None) -> str:
    return "" if typed is None else names.normalise(typed, "scheme")


def _prefix(typed: str) -> str:
    return typed and names.normalise(typed, "prefix of a")


def _role(typed: str | None) -> Role | None:
    try:
        return None if typed is None else Role(typed.strip().lower())
    except Malformed:
        raise InputError(f"there is no such role; choose from {', '.join(Role)}") from None


def _request(typed: str) -> str:
    return "/".join(map(names.normalise, typed.split("/", 1)))


def _seconds(value: int) -> int:
    if not 1 <= value <= MAX_SECONDS:
        raise InputError("that time is out of range; give one from a second to ten years")
    return int(value)


def _shown(target: StrPath | BinaryIO) -> str:
    return str(target) if isinstance(target, str | os.PathLike) else "-"
