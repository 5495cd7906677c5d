"""Writing invites and tokens. Their warrants are signed here, and never by the server."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from ska.common import files
from ska.common.operator import authority_file
from ska.common.operator.authority import Authority
from ska.common.operator.desk import Desk, NotDone
from ska.errors import InputError, Malformed, ProtocolError, Unavailable
from ska.protocol import admin, invite, trust
from ska.protocol.admin import Draft, Entry, Order, Prepared, Wanted
from ska.protocol.crypto.secret import Secret
from ska.protocol.invite import Invite, Vouching, read_wrap_keys
from ska.protocol.scheme import SCHEMES, Scheme, Terms
from ska.protocol.trust import Power, Warrant

Target = files.StrPath | BinaryIO


class Made(NamedTuple):
    name: str
    id: bytes
    expires: int


class Inviter:
    def __init__(self, desk: Desk, authority: Authority, order: Order) -> None:
        self._desk, self._authority, self._order = desk, authority, order

    def run(self, targets: Mapping[str, Target]) -> list[Made]:
        """Files first: a crash then leaves a useless file, not a name taken by a lost invite."""
        paths = [
            os.path.abspath(at) for at in targets.values() if isinstance(at, str | os.PathLike)
        ]
        if len(set(paths)) < len(paths):
            raise InputError("two invites would go to one file; give each its own")
        powers, made = self._desk.own_powers(), []
        wanted = [Wanted(name, self._left_over(target)) for name, target in targets.items()]
        # Every name is checked before any is recorded.
        batches = [
            (
                batch,
                self._desk.ask(
                    admin.Prepare(self._order, batch, powers[0].number if powers else 0), Prepared
                ),
            )
            for batch in _batches(wanted, self._desk.batch)
        ]
        for batch, prepared in batches:
            written: list[files.StrPath] = []
            entries = []
            try:
                for (name, left_over), draft in zip(batch, prepared.drafts, strict=True):
                    made.append(Made(name, Terms.decode(draft.terms).device_id, draft.expires))
                    if draft.sealed:
                        text, entry = self._complete(name, draft, prepared)
                        useless = bool(left_over) and draft.file_is_useless
                        written += _write(targets[name], text, replace=useless)
                        entries.append(entry)
            except BaseException:
                _remove(written)
                raise
            try:
                self._desk.ask(admin.Record(tuple(entries)), admin.Changed)
            except Exception as error:
                # With no answer, the invites may yet be recorded. A rerun tells which are.
                if not isinstance(error, Unavailable) or isinstance(error, NotDone):
                    _remove(written)
                raise
        return made

    def _complete(self, name: str, draft: Draft, prepared: Prepared) -> tuple[bytes, Entry]:
        terms, order = Terms.decode(draft.terms), self._order
        if terms.deployment != self._desk.deployment or not (order.uses or terms.name == name):
            raise Malformed
        self._check_scheme(terms.scheme)
        vouching, warrants = self._vouch(name, draft, prepared)
        text = Invite(
            terms,
            read_wrap_keys(terms, prepared.wrap_keys),
            prepared.route.urls,
            prepared.route.ca,
            draft.credential,
            draft.expires,
            draft.secret,
            draft.sealed_pass,
            vouching,
            name if order.uses else None,
            order.replace,
            prepared.route.proxy_ca,
        ).encode()
        return text, Entry(draft.sealed, warrants)

    def _check_scheme(self, scheme: Scheme) -> None:
        """From afar, a server that chose a weak one could read the device's links."""
        ordered = self._order.scheme
        is_safe = scheme.quantum_safe or self._desk.server_directory or ordered == "classic"
        if (
            not is_safe
            or ordered not in ("", scheme.name)
            or SCHEMES.get(scheme.name, scheme) != scheme
        ):
            raise ProtocolError(
                "the key server's scheme for this invite is not the one asked for, or is not "
                "quantum-safe; name one with --scheme, and if that fails the server may be lying"
            )

    def _vouch(
        self, name: str, draft: Draft, prepared: Prepared
    ) -> tuple[Vouching | None, tuple[bytes, ...]]:
        order, powers, deployment = self._order, self._desk.own_powers(), self._desk.deployment
        if not (powers or prepared.has_authority or self._authority.path.exists()):
            return None, ()
        # The server's word can narrow a right that is signed, and never give one.
        if order.replace and not order.role and draft.role.invites:
            limit = f" --prefix {draft.prefix}" if draft.prefix else ""
            raise InputError(
                f"the key server says that {name} may invite; "
                f"if so, add --role {draft.role}{limit}, and else --role device"
            )
        role = order.role or admin.Role.DEVICE
        prefix = draft.prefix if order.prefix is None and order.replace else order.prefix or ""
        if powers and not (order.replace or role.invites):
            charter, signer = trust.follow(powers[0], prepared.charters), powers[1]
            above: tuple[bytes, ...] = (prepared.own_warrant,)
        else:
            (charter, signer), above = self._authority.signer(prepared.charters), ()
        voucher = authority_file.new_key()
        power = Power.TOKEN if order.uses else Power.VOUCHER
        replaces = draft.replaces if order.replace else ()
        warrants = [Warrant(deployment, power, name, voucher.public, replaces).signed_by(signer)]
        own = authority_file.new_key() if role.invites else None
        if own:
            warrants.append(Warrant(deployment, Power.ADMIN, prefix, own.public).signed_by(signer))
        seed = own.seed if own else Secret(b"")
        return Vouching(
            charter, (*above, warrants[0]), voucher.seed, seed, b"".join(warrants[1:])
        ), tuple(warrants)

    def _left_over(self, target: Target) -> bytes:
        """Return the id in a file that is just an invite of this deployment."""
        if isinstance(target, str | os.PathLike) and os.path.isfile(target):
            with suppress(OSError, InputError), open(target, "rb") as file:
                left = Invite.decode(text := file.read(invite.MAX_BYTES + 1))
                if left.terms.deployment == self._desk.deployment and left.encode() == text:
                    return left.terms.device_id
        return b""


def _batches[T](items: Sequence[T], size: int) -> Iterator[tuple[T, ...]]:
    return (tuple(items[start : start + size]) for start in range(0, len(items), size))


def _write(target: Target, text: bytes, *, replace: bool) -> list[files.StrPath]:
    if not isinstance(target, str | os.PathLike):
        target.write(text)
        target.flush()
        return []
    if replace:
        _remove([target])
    files.create(target, text)
    return [target]


def _remove(paths: Sequence[files.StrPath]) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
