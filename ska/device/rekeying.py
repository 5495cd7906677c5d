"""Replacing a device's chain and prekey: by a rekey, or by rejoining."""

import os

from ska.device import exchanges, refusals
from ska.device.calls import RENEWING_REKEY, Caller
from ska.device.home.contact import Moment
from ska.device.home.links import FOR_EVER
from ska.device.home.state import REJOIN, OwnPrekey, State
from ska.errors import Malformed, Refused
from ska.protocol import exchange, labels, messages, prekeys, rejoin
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import digest
from ska.protocol.encoding import number
from ska.protocol.invite import read_wrap_keys
from ska.protocol.names import SERVER
from ska.protocol.operations import NAMES, AskPapers, Rekey, WrapKeys
from ska.protocol.rejoin import Application, Opening
from ska.protocol.structures import pack, unpack
from ska.protocol.tree import MAX_SKEW


def is_due(state: State, now: Moment, period: float) -> bool:
    """Each wait is cut by up to a quarter, so that a fleet which enrolled at once drifts apart."""
    share = digest(b"", state.fingerprint, number(state.prekey_number))[0] / 1024
    age = max(
        now.server - state.keyed.server,
        now.running - state.keyed.running if state.keyed.boot else 0,
    )
    needed = state.agenda.rekey or not state.prekeys
    return needed or age >= period * (1 - share) or now.server + MAX_SKEW < state.keyed.server


def get_papers(caller: Caller) -> None:
    if not caller.state.recovery.ticket:
        caller.call(AskPapers())


def rekey(caller: Caller, *, renew_links: bool) -> None:
    caller.catch_up()
    get_papers(caller)
    try:
        _rekey(caller, renew_links)
    except refusals.KeysChanged:
        _rekey(caller, renew_links)


def apply(caller: Caller) -> None:
    """Ask to rejoin. The request is saved, and each later call asks what has become of it."""
    state, device_id = caller.state, caller.terms.device_id
    ticket, secret = state.recovery.ticket, state.recovery.secret
    request = rejoin.create_request(secret, device_id, rejoin.Request(ticket, b"", b""))
    try:
        answer = messages.consume_answer(rejoin.mac_key(secret), request, caller.send(request))
    except Refused as refusal:
        raise refusals.explain(refusal.reason, SERVER) from None
    opening = unpack(Opening, answer)
    if opening.prekey_number > FOR_EVER:
        raise Malformed
    latest = max(state.prekey_number, opening.prekey_number)
    prekey_number = prekeys.next_number(latest, caller.now().server)
    proposed, proposal, own, signed = _propose(caller, opening.wrap_keys, secret, prekey_number)
    with caller.home.files() as files:
        application = pack(
            Application(
                signed, bool(state.prekeys), proposal, files.card(), state.trust.signing_warrant
            )
        )
    body = rejoin.Request(
        ticket, state.identity, exchanges.signer(state).sign(labels.APPLICATION, application)
    )
    request = rejoin.create_request(secret, device_id, body)
    caller.save(
        caller.state._replace(application=exchanges.pending(REJOIN, request, proposed, own))
    )


def _rekey(caller: Caller, renew_links: bool) -> None:
    wrap_keys, state = caller.call(WrapKeys()), caller.state
    prior = caller.chain.rekey_secret
    prekey_number = prekeys.next_number(state.prekey_number, caller.now().server)
    proposed, proposal, own, signed = _propose(caller, wrap_keys, prior, prekey_number)
    request = caller.request(Rekey(proposal, signed, renew_links))
    operation = RENEWING_REKEY if renew_links else NAMES[Rekey]
    caller.make(exchanges.pending(operation, request, proposed, own))


def _propose(
    caller: Caller, publics: bytes, prior: Secret, prekey_number: int
) -> tuple[exchange.Proposed, bytes, OwnPrekey, bytes]:
    terms, signer = caller.terms, exchanges.signer(caller.state)
    wrap_keys = read_wrap_keys(terms, publics)
    current = terms._replace(wrap_key_ids=tuple(key.id for key in wrap_keys))
    proposed, proposal = exchange.propose(
        current, wrap_keys, signer.fingerprint, prior, os.urandom, caller.observer
    )
    privates, signed = prekeys.create(terms, signer, prekey_number, os.urandom)
    return proposed, proposal, OwnPrekey(prekey_number, privates), signed
