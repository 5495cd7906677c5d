"""Changing groups. Each change tells the devices whose links it may end or allow."""

from ska.common.operator.desk import NotDone
from ska.errors import InputError
from ska.protocol import admin
from ska.server.admin.rights import Actor
from ska.server.store import notices
from ska.server.store.decisions import HALTED
from ska.server.store.groups import MAX_GROUPS
from ska.server.store.records import Records
from ska.server.store.rows import RuleRow


def set_members(records: Records, actor: Actor, request: admin.SetMembers, now: int) -> list[str]:
    group, changed = request.group, []
    _check_not_widening_in_a_halt(records, request.present)
    for name in request.names:
        actor.check_name(name)
        found = (records.devices.named(name, lock=True, standby=each) for each in (False, True))
        if not (rows := list(filter(None, found))):
            raise InputError(
                f"{name} is unknown or revoked, so no group has changed; see `ska devices`"
            )
        for row in rows:
            actor.check_target(row)
            groups = row.groups | {group} if request.present else row.groups - {group}
            if len(groups) > MAX_GROUPS:
                raise InputError(f"a device can be in {MAX_GROUPS} groups at most; remove some")
            if groups != row.groups:
                records.devices.rows.replace(
                    row, row._replace(group_names=" ".join(sorted(groups)), era=b"")
                )
                peers = records.links.peers_of(row.id)
                records.notices.add([(row.id, notices.OWN), *((peer, name) for peer, _ in peers)])
                changed.append(name)
    changed = list(dict.fromkeys(changed))
    for name in changed:
        records.audit.add(
            now, "added to group" if request.present else "removed from group", name, group
        )
    if changed:
        records.decisions.add(now, "membership")
    return changed


def set_rule(records: Records, request: admin.SetRule, now: int) -> list[str]:
    _check_not_widening_in_a_halt(records, request.allowed)
    event = "groups allowed" if request.allowed else "groups denied"
    return _change(records, request[:2], {"allowed": int(request.allowed)}, now, event, "")


def set_lifetime(records: Records, request: admin.SetLifetime, longest: int, now: int) -> list[str]:
    if request.seconds and not 2 <= request.seconds <= longest:
        raise InputError(
            f"a group can only shorten the life of links; give 2 to {longest} seconds, "
            "or raise link_lifetime in ska.toml"
        )
    pair, detail = (request.group, request.group), f" {request.seconds or 'default'}"
    return _change(records, pair, {"lifetime": request.seconds}, now, "group lifetime set", detail)


def _change(
    records: Records,
    pair: tuple[str, str],
    change: dict[str, int],
    now: int,
    event: str,
    detail: str,
) -> list[str]:
    one, other = sorted(pair)
    old = records.groups.rule(one, other)
    new = (old or RuleRow(one, other, 0, 0, 0))._replace(**change)  # type: ignore[arg-type]
    if new == old:
        return []
    records.groups.put(new._replace(revision=max(new.revision + 1, now)))
    records.decisions.add(now, "rule")
    # Finding the pairs concerned would take a look at every link, which their devices do instead.
    records.decisions.new_era()
    named = list(dict.fromkeys(pair))
    records.audit.add(now, event, "", " ".join(pair if not detail else named) + detail)
    return named


def _check_not_widening_in_a_halt(records: Records, widens: bool) -> None:
    if widens and records.decisions.meta().halted:
        raise NotDone(HALTED)
