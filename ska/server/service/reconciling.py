"""The operation `sync`: comparing a device's links with the server's rows, one peer at a time."""

import logging
import os
from collections.abc import Iterable

from ska.common.logs import log
from ska.errors import InputError, Malformed, Refused
from ska.protocol import names
from ska.protocol.links import MAX_LIFETIME
from ska.protocol.names import SERVER
from ska.protocol.reasons import Reason
from ska.protocol.route import Route
from ska.protocol.structures import pack
from ska.protocol.sync import Finding, Output, Stated, Statement, Sync, Synced
from ska.server.directory import Directory
from ska.server.service import peers
from ska.server.store.records import Records
from ska.server.store.rows import (
    HELD,
    LOST,
    SUSPENDED,
    THE_SERVER,
    DeviceRow,
    LinkRow,
    MetaRow,
    ReportRow,
)
from ska.server.store.tables import DamagedRecord

_PAGE = 200
_MAX_STATEMENTS = 2000
_MAX_VERSION = 32
_MAX_OUTGOING = 2
# Past this many rows for a pair, an issuer's word adds none, or it could fill the store.
_MAX_ADOPTED = 8


class Reconciler:
    def __init__(
        self, records: Records, directory: Directory, meta: MetaRow, caller: DeviceRow, now: int
    ) -> None:
        self.caller = caller
        """As it must be saved."""
        self._records, self._directory, self._meta, self._now = records, directory, meta, now
        self._config = directory.config
        self._links = records.links
        self._to_tell: list[tuple[bytes, str]] = []

    def sync(self, call: Sync) -> Synced:
        records, caller = self._records, self.caller
        if len(call.statements) > _MAX_STATEMENTS or not all(map(_fits, call.statements)):
            raise Malformed
        # Read first: a notice that comes later may be of a change that the findings miss.
        heard = records.notices.about(caller.id, [each.peer for each in call.statements])
        findings = tuple(map(self._finding, call.statements))
        records.notices.clear(heard)
        walk = b"" if call.walked == caller.walk else caller.walk
        if caller.era != self._meta.era:
            walk = os.urandom(8)
            # Whatever the walk leaves out, the device has lost, and is asked about afterwards.
            self._to_tell += [(caller.id, name) for _, name in self._links.peers_of(caller.id)]
        records.notices.add(self._to_tell)
        changed = [] if walk else records.notices.first(caller.id, _PAGE)
        records.notices.clear([notice for notice, _ in changed])
        self.caller = caller._replace(
            era=self._meta.era,
            walk=walk,
            version=call.version[:_MAX_VERSION],
            synced=self._now,
            wall_clock=call.wall_clock,
        )
        oldest = self._links.oldest_prekey(caller.id)
        return Synced(
            findings,
            tuple(_names(peer for _, peer in changed)),
            walk,
            oldest if isinstance(oldest, int) and oldest >= 0 else caller.prekey,
            self._route_after(call.route),
            records.cards.number(),
        )

    def _route_after(self, held: bytes) -> Route | None:
        if (route := self._directory.route).digest == held:
            return None
        return route._replace(credential=self._directory.client_credential())

    def _finding(self, statement: Statement) -> Finding:
        name = statement.peer
        if name == SERVER:
            return Finding(name, None, 0, tuple(self._rows(self.caller.id, THE_SERVER)))
        if statement.outputs is not None:
            self._report(name, statement.outputs)
        try:
            peer, lifetime = peers.find(
                self._records, self._config, self.caller, name, statement.pinned, self._now
            )
        except peers.Denied as denial:
            # So that the other end hears of it, even if the right comes back before it syncs.
            ends = self.caller.id, denial.peer.id
            rows = *self._rows(*ends).values(), *self._rows(*reversed(ends)).values()
            if sum(self._links.mark(row, LOST) for row in rows):
                self._to_tell.append((denial.peer.id, self.caller.name))
            return Finding(name, denial.reason)
        except Refused as refusal:
            return Finding(name, refusal.reason)
        except DamagedRecord as error:
            log(str(error), logging.ERROR)
            return Finding(name, Reason.DAMAGED)
        outgoing = self._outgoing(peer, statement.outgoing)
        to_fetch = self._incoming(peer, statement.incoming)
        if peer.status == SUSPENDED:
            return Finding(name, Reason.PEER_SUSPENDED)
        fetched = tuple(row.id for row in outgoing if row.fetched)
        unfetched = tuple(row.id for row in outgoing if not row.fetched)
        return Finding(name, None, peer.floor, fetched, unfetched, to_fetch, lifetime)

    def _outgoing(self, peer: DeviceRow, stated: tuple[Stated, ...]) -> list[LinkRow]:
        rows, known = self._rows(self.caller.id, peer.id), []
        # Once the collector has stated all its links, one with no row is one that it lacks.
        has_stated = peer.era == self._meta.era and not peer.walk and not self._meta.halted
        for link in stated:
            if link.id in rows:
                known.append(rows[link.id])
            elif link.fetched and not has_stated and len(rows) < _MAX_ADOPTED:
                known.append(self._adopt(self.caller.id, peer.id, link))
                # In a halt, a collector that lacks the link would wake the issuer, without end.
                if not self._meta.halted:
                    self._to_tell.append((peer.id, self.caller.name))
        return [row for row in known if row.fetched != LOST]

    def _incoming(self, peer: DeviceRow, stated: tuple[Stated, ...]) -> tuple[int, ...]:
        rows, tell = self._rows(peer.id, self.caller.id), False
        for link in stated:
            if not (row := rows.pop(link.id, None)):
                self._adopt(peer.id, self.caller.id, link)
            else:
                tell |= self._links.mark(row, HELD)
        lost = sorted((row for row in rows.values() if row.fetched), key=lambda row: -row.expires)
        for at, row in enumerate(lost):
            tell |= row.fetched == HELD and row.expires > self._now
            # With no row, the issuer's word could bring the link back.
            if at < _MAX_OUTGOING and row.expires > self._now:
                self._links.mark(row, LOST)
            else:
                self._links.rows.remove(row)
        self._to_tell += [(peer.id, self.caller.name)] * tell
        waiting = (row for row in rows.values() if not row.fetched and row.expires > self._now)
        return tuple(row.id for row in sorted(waiting, key=lambda row: -row.expires)[:_PAGE])

    def _rows(self, issuer: bytes, collector: bytes) -> dict[int, LinkRow]:
        """A damaged row counts as a lost link, and so the pair mends itself."""
        rows = {}
        for row, sound, _ in self._links.between(issuer, collector):
            if sound:
                rows[row.id] = row
            else:
                self._links.rows.remove(row)
                self._records.audit.add_repeatable(
                    self._now, "damaged record", "", "of a link; dropped"
                )
                self._to_tell += [
                    (issuer, name) for at, name in self._links.peers_of(issuer) if at == collector
                ]
        return rows

    def _adopt(self, issuer: bytes, collector: bytes, link: Stated) -> LinkRow:
        """With a row for the link, a later revocation of either end reaches the other."""
        expires = min(link.expires, self._now + MAX_LIFETIME)
        row = LinkRow(issuer, collector, link.id, expires, fetched=HELD)
        self._links.rows.add(row)
        return row

    def _report(self, peer: str, outputs: tuple[Output, ...]) -> None:
        reports, caller = self._records.reports, self.caller
        reports.remove(ReportRow(caller.id, peer, 0, b""))
        if outputs and self._records.count_reports(caller.id) < self._config.max_links:
            reports.add(ReportRow(caller.id, peer, self._now, pack(outputs, tuple[Output, ...])))


def _fits(statement: Statement) -> bool:
    links = statement.outgoing + statement.incoming
    return len(statement.outgoing) <= _MAX_OUTGOING and all(link.id < 2**32 for link in links)


def _names(texts: Iterable[object]) -> list[str]:
    """A notice has no tag, and one that is damaged must not spoil the reply."""
    found = []
    for text in texts:
        try:
            found.append(names.normalise(str(text)))
        except InputError:
            log("a notice in the store is damaged, and is dropped", logging.ERROR)
    return found
