"""Carrying out an operator's request, whether it came by a call or from the directory."""

from collections.abc import Callable

from ska.errors import Malformed
from ska.protocol import admin
from ska.server.admin import grouping, listing, revoking, signing
from ska.server.admin.confirming import Confirmation
from ska.server.admin.rights import Actor
from ska.server.directory import Directory
from ska.server.store.records import Records


def read(directory: Directory, actor: Actor, request: object) -> object:
    """Answer a request that changes no record, in no transaction."""
    actor.check(request)
    if isinstance(request, admin.Prepare):
        from ska.server.admin import invites  # Slow to import, for its certificates and KEMs.

        return invites.prepare(directory, actor, request)
    now = directory.now()
    with directory.store.reading() as records:
        match request:
            case admin.ListDevices():
                return listing.devices(records, request, now)
            case admin.ListTokens():
                return listing.tokens(records, actor, request.after, now)
            case admin.ListGroups():
                return listing.groups(records, directory.config.link_lifetime)
            case admin.ListReports():
                return listing.reports(records, request, now)
            case admin.ListEvents():
                return listing.events(records, request)
            case admin.Survey():
                return admin.Standing(
                    now, bool(records.decisions.meta().halted), records.cards.after(0)
                )
            case admin.ListUnsigned():
                return signing.unsigned(records, request.after)
            case admin.ListWarrants():
                rows = records.cards.signed_by_none_of(request.key_ids, request.after)
                return admin.Warrants(
                    tuple(row.signed for row in rows), rows[-1].id if rows else b""
                )
    raise Malformed


def plan(directory: Directory, actor: Actor, request: object) -> Callable[[Records], admin.Changed]:
    """Do a change's long reading, and return the work for its transaction.

    If that work raises, the caller must undo what it has written.
    """
    misnamed = []
    if isinstance(request, admin.Revoke) and actor.role is admin.Role.ADMIN:
        with directory.store.reading() as records:
            if records.devices.holder_of(request.name) is None:
                misnamed = records.devices.misnamed(request.name)
    return lambda records: _change(records, directory, actor, request, misnamed)


def _change(
    records: Records, directory: Directory, actor: Actor, request: object, misnamed: list[object]
) -> admin.Changed:
    actor.check(request)
    records.decisions.meta(lock=True)
    now = directory.now()
    match request:
        case admin.Record():
            from ska.server.admin import invites

            changed = invites.record(records, directory, actor, request)
        case admin.Revoke():
            changed = revoking.revoke(records, actor, request, misnamed, now)
        case admin.RevokeToken():
            changed = revoking.revoke_token(records, actor, request.token, now)
        case admin.Confirm():
            changed = Confirmation(records, actor, now).run(request.names)
        case admin.SetMembers():
            changed = grouping.set_members(records, actor, request, now)
        case admin.SetRule():
            changed = grouping.set_rule(records, request, now)
        case admin.SetLifetime():
            changed = grouping.set_lifetime(records, request, directory.config.link_lifetime, now)
        case admin.PutCharter():
            changed = signing.put_charter(records, directory.deployment, request.signed, now)
        case admin.PutWarrants():
            changed = signing.put_warrants(records, request, now)
        case _:
            raise Malformed
    return admin.Changed(tuple(changed))
