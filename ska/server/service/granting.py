"""The server's half of the exchange, for enrolment and rekey: steps E2 and E3."""

import os
import threading
from contextlib import nullcontext

from ska.errors import Malformed, Refused
from ska.protocol import exchange
from ska.protocol import observer as stages
from ska.protocol.crypto.secret import Secret
from ska.protocol.exchange import Agreement, Proposal
from ska.protocol.links import Span
from ska.protocol.observer import Observer
from ska.protocol.reasons import Reason
from ska.protocol.scheme import Terms
from ska.server.directory import Directory


class Granter:
    def __init__(self, directory: Directory, observer: Observer) -> None:
        self._directory = directory
        self._observer = observer
        self._costly = threading.Lock()

    def grant(
        self, terms: Terms, fingerprint: bytes, authority: Secret, encoded: bytes, counter: int
    ) -> tuple[Agreement, bytes]:
        """Answer an authentic proposal. This may be slow, so it runs outside any transaction."""
        try:
            return self._grant(terms, fingerprint, authority, encoded, counter)
        except Malformed:
            raise Refused(Reason.MALFORMED) from None

    def _grant(
        self, terms: Terms, fingerprint: bytes, authority: Secret, encoded: bytes, counter: int
    ) -> tuple[Agreement, bytes]:
        scheme, directory = terms.scheme, self._directory
        proposal = Proposal.decode(encoded, terms)
        with directory.store.reading() as records:
            handles = records.wrap_keys.handles(terms.wrap_key_ids)
        with self._observer.stage(stages.UNWRAP):
            items = [(handles[kem], kem, data) for kem, data in proposal.vault_inputs(scheme)]
            opened, root = directory.vault.unwrap(items)
            combined = exchange.combine_shares(scheme, proposal, opened, fingerprint, authority)
        # One heavy derivation at a time bounds a worker's memory in a rush.
        with self._costly if terms.cost.is_heavy else nullcontext():
            derived = exchange.stretch(combined, terms.cost, self._observer)
        with self._observer.stage(stages.SYMMETRIC_KEY):
            span = Span.starting(directory.now(), directory.config.link_lifetime, os.urandom)
            return exchange.create_grant(
                scheme, proposal, combined, derived, root, span, counter, os.urandom
            )
