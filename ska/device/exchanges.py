"""The device's half of the exchange, which enrolment, rekey and rejoin share."""

from collections.abc import Callable
from functools import partial

from ska.common.documents import Damaged
from ska.device.home.contact import Moment
from ska.device.home.state import OwnPrekey, Pending, Recovery, State
from ska.protocol import exchange
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import DIGEST_BYTES
from ska.protocol.identity import Signer
from ska.protocol.names import SERVER
from ska.protocol.observer import Observer
from ska.protocol.scheme import Terms


def signer(state: State) -> Signer:
    algorithms = Terms.decode(state.terms).scheme.signatures
    if len(algorithms) != len(state.signature_keys):
        raise _damaged(state)
    return Signer(state.fingerprint, algorithms, state.signature_keys)


def pending(
    operation: str, request: bytes, proposed: exchange.Proposed, prekey: OwnPrekey | None = None
) -> Pending:
    secrets = (proposed.combined.secret, *proposed.ephemeral)
    return Pending(operation, request, SERVER, proposed.combined.digest, secrets, prekey)


def expect_grant(
    state: State, saved: Pending, counter: int, observer: Observer
) -> Callable[[bytes], exchange.Agreement]:
    """Return step E4. A heavy Argon2id starts at once, and runs while the request travels."""
    terms = Terms.decode(state.terms)
    if (len(saved.secrets), len(saved.context)) != (1 + len(terms.scheme.kems), DIGEST_BYTES):
        raise _damaged(state)
    combined = exchange.Combined(saved.secrets[0], saved.context)
    proposed = exchange.Proposed(combined, saved.secrets[1:])
    derived: Callable[[], Secret] = partial(exchange.stretch, combined, terms.cost, observer)
    if terms.cost.is_heavy:
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(1)
        derived = pool.submit(derived).result
        pool.shutdown(wait=False)
    return lambda grant: exchange.consume_grant(
        terms.scheme, proposed, derived(), grant, counter, observer
    )


def granted(state: State, saved: Pending, agreement: exchange.Agreement, now: Moment) -> State:
    chain, papers = agreement.chain, agreement.papers
    state = state._replace(
        chain=chain,
        recovery=Recovery(*papers, chain.recovery_secret) if papers else Recovery(b""),
        keyed=now,
        pending=None,
        application=None,
        contact=state.contact._replace(standing=None),
        agenda=state.agenda._replace(rekey=False),
    )
    if not (new := saved.prekey):
        return state
    earlier = (each._replace(replaced_at=each.replaced_at or now.running) for each in state.prekeys)
    return state._replace(prekeys=(*earlier, new), prekey_number=new.number)


def _damaged(state: State) -> Damaged:
    return Damaged(
        f"{state.name}'s device.json is damaged; have it revoked, and enrol it again in a new home"
    )
