"""The server's side of invites and tokens: drafting them, and recording the drafts."""

import os
from typing import NamedTuple

from ska.common.operator.desk import NotDone
from ska.errors import AuthenticationFailed, ConfigError, InputError, ProtocolError
from ska.protocol import admin, envelope, labels, messages, names, trust
from ska.protocol.admin import Draft, Order, Prepared, Role
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.protocol.crypto.symmetric import seal, unseal
from ska.protocol.encoding import join
from ska.protocol.envelope import Pass
from ska.protocol.scheme import ID_BYTES, Scheme, Terms
from ska.protocol.structures import pack, unpack
from ska.protocol.trust import Charter, Power
from ska.server.admin import keys
from ska.server.admin.rights import Actor
from ska.server.directory import Directory
from ska.server.store.cards import signer_of
from ska.server.store.decisions import HALTED
from ska.server.store.devices import DeviceKeys
from ska.server.store.groups import MAX_GROUPS
from ska.server.store.records import Records
from ska.server.store.rows import INVITED, DeviceRow

DEFAULT_GROUP = "default"
_MAX_LIFETIME = 3650 * 86_400


class _Sealed(NamedTuple):
    row: DeviceRow
    secret: Secret


def prepare(directory: Directory, actor: Actor, request: admin.Prepare) -> Prepared:
    """This may need the vault, and so runs in no transaction."""
    order, now, config = request.order, directory.now(), directory.config
    with directory.store.reading() as records:
        _check_not_halted(records)
        planned = [_plan(records, actor, order, each.name, now) for each in request.wanted]
        # A replacement keeps its scheme, unless the order names another.
        earlier = {old.read_terms().scheme.name for _, old in planned if old and old.terms}
        if not order.scheme and len(earlier) > 1:
            raise InputError("those devices differ in scheme; name one, or replace them apart")
        scheme = config.scheme(order.scheme or next(iter(earlier), None))
        scheme.check_fit()
        verdicts = [
            _judge_file(records, row, scheme, *each[1:], now)
            for (row, _), each in zip(planned, request.wanted, strict=True)
        ]
        replaces = [_former(records, row.name) if order.replace else () for row, _ in planned]
        charters, has_authority = records.cards.after(request.charter), bool(records.cards.number())
        own = records.cards.chain(actor.row.signing) if actor.row else ()
    if not has_authority and any(Role(row.role).invites or row.standby for row, _ in planned):
        raise ConfigError("that needs an authority, and there is none; run `ska authority adopt`")
    wrap_keys = keys.enable(directory, scheme)
    directory.unlock()
    drafts = []
    for (row, _), (kept, useless), former in zip(planned, verdicts, replaces, strict=True):
        secret, device_id = Secret(os.urandom(KEY_BYTES)), os.urandom(ID_BYTES)
        terms = Terms(
            directory.deployment,
            device_id,
            row.name,
            scheme,
            config.cost,
            tuple(key.id for key in wrap_keys),
        )
        name = names.token_name(row.name, device_id) if order.uses else row.name
        lifetime = min(order.lifetime or config.invite_lifetime, _MAX_LIFETIME)
        row = kept or row._replace(
            id=device_id, name=name, terms=terms.encode(), invite_expires=now + lifetime
        )
        holder = Pass(device_id, 0, envelope.door_key(messages.invite_mac_key(secret)))
        sealed = seal(
            directory.key(labels.DRAFT), labels.DRAFT, pack(_Sealed(row, secret)), b"", os.urandom
        )
        drafts.append(
            Draft(
                row.terms,
                directory.client_credential(),
                secret,
                holder.seal(directory.key(labels.PASS_KEY), os.urandom),
                row.invite_expires,
                Role(row.role),
                row.prefix,
                former,
                b"" if kept else sealed,
                useless,
            )
        )
    publics = join(*(key.public for key in wrap_keys))
    return Prepared(publics, directory.route, charters, has_authority, b"".join(own), tuple(drafts))


def record(
    records: Records, directory: Directory, actor: Actor, request: admin.Record
) -> list[str]:
    _check_not_halted(records)
    devices, now, charter, recorded = records.devices, directory.now(), records.cards.charter(), []
    for entry in request.entries:
        try:
            row, secret = unpack(
                _Sealed, unseal(directory.key(labels.DRAFT), labels.DRAFT, entry.sealed, b"")
            )
        except AuthenticationFailed:
            raise InputError("that draft is not this server's; run the command again") from None
        terms = row.read_terms()
        _check_rights(actor, row, terms.name)
        # A draft serves once, or whoever kept it could undo its revocation.
        is_used = devices.rows.any("id = ?", row.id) or records.decisions.has_revoked(row.id)
        if (
            is_used
            or row.inviter != (actor.row.id if actor.row else b"")
            or row.invite_expires <= now
        ):
            raise InputError("that draft is used up; run the command again")
        if (
            tuple(key.id for key in records.wrap_keys.current(terms.scheme.wrap_kems))
            != terms.wrap_key_ids
        ):
            raise NotDone("the wrap keys were rotated just now; run the command again")
        if lapsed := _check_free(records, row, now):
            records.announce_revocation(lapsed, now)
            devices.erase(lapsed)
        if charter or entry.warrants:
            row = _with_warrants(records, charter, actor, row, entry.warrants)
        if not devices.rows.add(
            devices.holding(row, DeviceKeys(secret, messages.invite_mac_key(secret)))
        ):
            raise InputError(
                f"{row.name} was invited just now by someone else; choose another name"
            )
        records.audit.add(now, *_event(row, terms))
        recorded.append(row.name)
    return recorded


def _plan(
    records: Records, actor: Actor, order: Order, typed: str, now: int
) -> tuple[DeviceRow, DeviceRow | None]:
    """Return the row to be, without its id and terms, and the one that it would replace."""
    name, old = names.normalise(typed), None
    if name == names.SERVER and not order.uses:
        raise InputError(f"the name {name} stands for the key server; choose another")
    actor.check_name(name)
    if order.replace:
        if actor.role is not Role.ADMIN:
            raise actor.lacks("replace a device", "that takes the role admin")
        old = records.devices.last_enrolled_as(name)
        if not (old or _former(records, name)):
            raise InputError(f"no device has enrolled as {name}; invite it without --replace")
        if old:
            actor.check_target(old)
    inherited = old or DeviceRow(b"", name, INVITED, "", b"", now, now)
    default = actor.row.group_names if actor.row and actor.role is Role.INVITER else DEFAULT_GROUP
    role = order.role or Role(inherited.role)
    row = DeviceRow(
        b"",
        name,
        INVITED,
        " ".join(sorted(set(order.groups))) or (old.group_names if old else default),
        b"",
        now,
        now,
    )
    row = row._replace(
        role=str(role),
        prefix=(inherited.prefix if order.prefix is None else order.prefix) if role.invites else "",
        standby=int(order.replace),
        uses=order.uses or None,
        silence=min(order.silence, _MAX_LIFETIME) or inherited.silence,
        inviter=actor.row.id if actor.row else b"",
    )
    if order.prefix and not role.invites:
        raise InputError("a prefix limits an admin or an inviter; give --role too")
    if len(row.groups) > MAX_GROUPS:
        raise InputError(f"a device can be in {MAX_GROUPS} groups at most; name fewer")
    if order.uses and (order.replace or role is not Role.DEVICE):
        raise InputError("a token gives no role and replaces no device; use `ska invite`")
    _check_rights(actor, row, name)
    return row, old


def _check_rights(actor: Actor, row: DeviceRow, name: str) -> None:
    actor.check_name(name)
    actor.check_groups(row.groups)
    if row.role != Role.DEVICE:
        actor.check_unlimited(f"give the role {row.role}")


def _judge_file(
    records: Records, row: DeviceRow, scheme: Scheme, left_over: bytes, now: int
) -> tuple[DeviceRow | None, bool]:
    """Return the open invite in the file if it is the one ordered, and whether the file can go."""
    left = records.devices.get(left_over) if left_over else None
    if (
        left
        and left.status == INVITED
        and left.invite_expires > now
        and left.uses is None
        and not row.uses
    ):
        ordered = ("name", "group_names", "role", "prefix", "standby")
        if left.read_terms().scheme == scheme and all(
            getattr(left, at) == getattr(row, at) for at in ordered
        ):
            return left, False
    if not row.uses:
        _check_free(records, row, now)
    return None, bool(left_over) and not left and not records.decisions.has_revoked(left_over)


def _former(records: Records, name: str) -> tuple[bytes, ...]:
    """Several, so that a peer that has missed one replacement follows the next."""
    old = records.devices.last_enrolled_as(name)
    known = [old.fingerprint, *records.cards.replaced_by(old)] if old else []
    known += records.decisions.revoked_keys(name, trust.MAX_REPLACED)
    return tuple(dict.fromkeys(filter(None, known)))[: trust.MAX_REPLACED]


def _check_free(records: Records, row: DeviceRow, now: int) -> DeviceRow | None:
    """Return the lapsed invite or device, if any, that is still in the way."""
    name = row.name
    other = records.devices.named(name, standby=bool(row.standby))
    if not row.standby and not other:
        other = records.devices.named(name, standby=True)
    if not other or other.has_lapsed(now):
        return other
    if other.status != INVITED:
        raise InputError(
            f"{name} is already enrolled; choose another name, or add --replace to replace it"
        )
    if row.standby:
        return other
    raise InputError(f"{name} has an open invite; use that, or `ska revoke {name}` to cancel it")


def _with_warrants(
    records: Records,
    charter: Charter | None,
    actor: Actor,
    row: DeviceRow,
    warrants: tuple[bytes, ...],
) -> DeviceRow:
    """Keep out those that would fail at a peer, or that were signed for something else."""
    role, cards = Role(row.role), records.cards
    if not charter:
        raise ConfigError("the store has lost its authority; run `ska authority sign`")
    try:
        if len(warrants) != 1 + role.invites:
            raise AuthenticationFailed
        # Cards are public, and a copy of another's warrant would take that one's place.
        bodies = list(map(trust.unverified_warrant, warrants))
        if any(cards.warrants.any("id = ?", each.id) for each in bodies):
            raise AuthenticationFailed
        if any((each.power, each.name) != (Power.ADMIN, row.prefix) for each in bodies[1:]):
            raise AuthenticationFailed
        by_admin = bool(actor.row) and not (row.standby or role.invites)
        above = cards.chain(actor.row.signing) if actor.row and by_admin else ()
        warrant = trust.verify_warrants(charter, (*above, warrants[0]))
        power = Power.TOKEN if row.uses else Power.VOUCHER
        if (warrant.power, warrant.name) != (power, row.read_terms().name):
            raise AuthenticationFailed
        signer = b"" if above else signer_of(charter, warrants[0])
        own = [cards.put(each, signer_of(charter, each)) for each in warrants[1:]]
    except ProtocolError:
        raise ConfigError(
            "the invite's warrant is not the present authority's; run the command again, and if "
            "that fails have this admin replaced"
        ) from None
    last = cards.put(warrants[0], signer, b"" if row.uses else row.id)
    ids = (actor.row.signing if actor.row and above else b"") + join(last)
    return row._replace(warrants=ids, signing=join(*own))


def _check_not_halted(records: Records) -> None:
    if records.decisions.meta().halted:
        raise NotDone(HALTED)


def _event(row: DeviceRow, terms: Terms) -> tuple[str, str, str]:
    detail = f"scheme {terms.scheme.name}, groups {row.group_names}"
    if row.uses:
        return (
            "token made",
            "",
            f"{names.token_id(row.id)} for {terms.name}, {row.uses} uses, {detail}",
        )
    if row.role != Role.DEVICE:
        detail += f", role {row.role}" + (f" for {row.prefix}" if row.prefix else "")
    return "replacement invited" if row.standby else "invited", row.name, detail
