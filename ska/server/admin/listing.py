"""What an operator can read, a page at a time."""

from ska.protocol import admin, identity, names, rejoin
from ska.protocol.admin import DeviceInfo, DevicePage
from ska.protocol.encoding import printable
from ska.protocol.scheme import Terms
from ska.protocol.structures import unpack
from ska.protocol.sync import Output
from ska.server.admin import confirming
from ska.server.admin.rights import Actor
from ska.server.store.records import Records
from ska.server.store.rows import ACTIVE, INVITED, REVOKED, DeviceRow, RejoinRow

_MAX_PAGE = 500


def devices(records: Records, request: admin.ListDevices, now: int) -> DevicePage:
    after, limit, prefix, status, group = request
    limit = min(max(limit, 1), _MAX_PAGE)
    rows = [] if status == "waiting" else records.devices.page(after, limit, prefix, status, group)
    requests = records.rejoins.page(after, limit, prefix) if status in ("", "waiting") else []
    waiting = {each.device for each in requests}
    found = [(each.name, _describe_request(records, each)) for each in requests]
    for each in rows:
        row = each.row
        if not each.sound:
            found.append((str(row.name), DeviceInfo(records.devices.name_of(each), "damaged")))
        else:
            hidden = row.id in waiting and row.status != ACTIVE
            found.append(
                (
                    row.name,
                    _describe(row, now)._replace(status="") if hidden else _describe(row, now),
                )
            )
    # A page ends with a whole name, and neither list may have more before that one.
    listed = sorted({name for name, _ in found})
    last = listed[limit - 1] if len(listed) >= limit else ""
    if len(rows) >= limit:
        last = min(filter(None, (last, str(rows[-1].row.name))))
    if len(requests) >= limit:
        last = min(filter(None, (last, requests[-1].name)))
    shown = (
        info
        for name, info in sorted(found, key=lambda pair: pair[0])
        if (not last or name <= last) and info.status and status in ("", info.status)
        if not group or group in info.groups
    )
    return DevicePage(tuple(shown), printable(last))


def tokens(records: Records, actor: Actor, after: str, now: int) -> admin.TokenPage:
    rows = records.devices.tokens(actor.prefix, after, _MAX_PAGE)
    found = []
    for row in rows:
        status = "open" if row.uses else "used up"
        if row.status == REVOKED or row.invite_expires <= now:
            status = REVOKED if row.status == REVOKED else "expired"
        head = names.token_id(row.id), row.read_terms().name, status, row.uses or 0
        found.append(
            admin.TokenInfo(*head, tuple(sorted(row.groups)), row.invite_expires, row.silence)
        )
    return admin.TokenPage(tuple(found), rows[-1].name if len(rows) == _MAX_PAGE else "")


def groups(records: Records, lifetime: int) -> admin.Groups:
    sizes, checked = records.groups.sizes(), records.groups.rules.survey()
    if not all(each.sound for each in checked):
        raise records.groups.rules.damaged()
    rules = [each.row for each in checked]
    links = {name: {name} for name in (*sizes, *(at for rule in rules for at in rule[:2]))}
    for one, other, allowed, *_ in rules:
        for this, that in ((one, other), (other, one)):
            (links[this].add if allowed else links[this].discard)(that)
    lifetimes = {rule.one: min(rule.lifetime, lifetime) for rule in rules if rule.lifetime}
    return admin.Groups(
        tuple(
            admin.GroupInfo(
                printable(name),
                sizes[name],
                tuple(map(printable, sorted(links[name]))),
                lifetimes.get(name, lifetime),
            )
            for name in sorted(links)
        )
    )


def reports(records: Records, request: admin.ListReports, now: int) -> admin.Reports:
    found: list[admin.Report] = []
    owners: dict[bytes, DeviceRow | None] = {}
    for page in records.reports.pages(after=request):
        for row, sound, _ in page:
            if sound and row.device not in owners:
                owners[row.device] = records.devices.sound(row.device)
            if sound and (owner := owners[row.device]):
                silent = max(now - (owner.seen or 0), 0)
                outputs = unpack(tuple[Output, ...], row.outputs)
                found.append(admin.Report(row.device, owner.name, row.peer, silent, outputs))
        if found:
            break
    return admin.Reports(tuple(found))


def events(records: Records, request: admin.ListEvents) -> admin.EventPage:
    page = records.audit.page(request.after, request.last, request.device)
    shown = (
        admin.Event(
            row.at, row.event, row.device, printable(row.detail), row.times, row.actor, row.origin
        )
        for row in page
    )
    return admin.EventPage(tuple(row.id for row in page), tuple(shown))


def _describe(row: DeviceRow, now: int) -> DeviceInfo:
    known = row.synced is not None and row.wall_clock is not None
    return DeviceInfo(
        row.name,
        "expired" if row.has_lapsed(now) else row.status,
        row.read_terms().scheme.name if row.terms else "",
        row.group_names.split(),
        row.fingerprint.hex() or None,
        row.invited,
        row.keyed,
        row.seen,
        row.role,
        row.version or None,
        (row.wall_clock or 0) - (row.synced or 0) if known else None,
        "a replacement" if row.standby and row.status == INVITED else None,
    )


def _describe_request(records: Records, request: RejoinRow) -> DeviceInfo:
    stored = records.devices.sound(request.device)
    if len(records.rejoins.of(request.device)) > 1:
        why = "several homes ask, so confirm one by name and code"
    elif confirming.is_routine(request, stored):
        why = "it rekeyed since the store's record"
    elif stored and stored.keyed:
        why = "its home is stale or a copy, so confirm it by name"
    else:
        why = "the store has no record of it, so confirm it by name"
    return DeviceInfo(
        request.name,
        "waiting",
        Terms.decode(request.terms).scheme.name,
        request.group_names.split(),
        identity.fingerprint(request.identity).hex(),
        seen_at=request.asked,
        role=stored.role if stored else request.role,
        note=f"request {rejoin.code(request.request)}: {why}",
    )
