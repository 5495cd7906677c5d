"""The server's half of the exchange, for enrolment and rekey: steps E2 and E3."""

import logging
import os
import threading
from contextlib import nullcontext

from ska.common.logs import log
from ska.errors import AuthenticationFailed, Malformed, OtherLiboqs, Refused
from ska.protocol import envelope, exchange, labels
from ska.protocol import observer as stages
from ska.protocol.chain import Chain
from ska.protocol.crypto.secret import Secret
from ska.protocol.envelope import Pass
from ska.protocol.exchange import Agreement, Proposal
from ska.protocol.links import Span
from ska.protocol.observer import Observer
from ska.protocol.reasons import Reason
from ska.protocol.rejoin import Papers, Ticket
from ska.protocol.scheme import Terms
from ska.protocol.tree import Link
from ska.server.config import Config
from ska.server.directory import Directory
from ska.server.store.records import Records
from ska.server.store.rows import HELD, THE_SERVER, DeviceRow, LinkRow


class Granter:
    def __init__(self, directory: Directory, observer: Observer) -> None:
        self._directory = directory
        self._observer = observer
        self._costly = threading.Lock()

    def grant(
        self, terms: Terms, fingerprint: bytes, prior: Secret, encoded: bytes, counter: int
    ) -> tuple[Agreement, bytes]:
        """Answer an authentic proposal. This may be slow, so it runs outside any transaction."""
        try:
            return self._grant(terms, fingerprint, prior, encoded, counter)
        except Malformed as error:
            raise Refused(reason_for(error)) from None

    def _grant(
        self, terms: Terms, fingerprint: bytes, prior: Secret, encoded: bytes, counter: int
    ) -> tuple[Agreement, bytes]:
        scheme, directory = terms.scheme, self._directory
        proposal = Proposal.decode(encoded, terms)
        with directory.store.reading() as records:
            handles = records.wrap_keys.handles(terms.wrap_key_ids)
        with self._observer.stage(stages.UNWRAP):
            items = [(handles[kem], kem, data) for kem, data in proposal.vault_inputs(scheme)]
            opened, root = directory.unwrap(items)
            combined = exchange.combine_shares(scheme, proposal, opened, fingerprint, prior)
        # One heavy derivation at a time bounds a worker's memory in a rush.
        with self._costly if terms.cost.is_heavy else nullcontext():
            derived = exchange.stretch(combined, terms.cost, self._observer)
        with self._observer.stage(stages.SYMMETRIC_KEY):
            span = Span.starting(directory.now(), directory.config.link_lifetime, os.urandom)
            return exchange.create_grant(
                scheme, proposal, combined, derived, root, span, counter, os.urandom
            )


def reason_for(error: Malformed | AuthenticationFailed) -> Reason:
    """What an authentic request that cannot be used is told."""
    if isinstance(error, OtherLiboqs):
        log(str(error), logging.ERROR)
        return Reason.LIBOQS
    return Reason.MALFORMED


def papers(directory: Directory, device: DeviceRow, chain: Chain) -> Papers:
    holder = Pass(device.id, device.prekey, envelope.door_key(chain.mac_key))
    record = device.terms, device.fingerprint, device.group_names, device.prekey, device.floor
    rights = device.role, device.prefix, device.silence, device.signing
    return Papers(
        holder.seal(directory.key(labels.PASS_KEY), os.urandom),
        Ticket(*record, chain.recovery_secret, *rights).seal(
            directory.key(labels.TICKET_KEY), os.urandom
        ),
    )


def keep_server_link(records: Records, config: Config, device: DeviceRow, link: Link) -> None:
    """Past the limit the oldest goes, so that a rekey is never refused for want of room."""
    row = LinkRow(device.id, THE_SERVER, link.id, link.expires, fetched=HELD)
    if not records.links.rows.add(records.links.holding(row, link.nodes)):
        raise Refused(Reason.DUPLICATE)
    records.links.trim_to_server(device.id, config.max_links)
