"""Publishing this device's claims, and checking those of its peers against their pins."""

from collections.abc import Sequence
from typing import NamedTuple

from ska.common.documents import Damaged
from ska.device import exchanges, linking
from ska.device.calls import Caller
from ska.device.home.pins import Pin
from ska.errors import Malformed, ProtocolError, Refused
from ska.protocol import claims, names
from ska.protocol.claims import Claim, Claimed, Claims
from ska.protocol.identity import Identity
from ska.protocol.structures import unpack


class Outcome(NamedTuple):
    verified: list[Claim]
    contested: tuple[Claim, ...]
    problems: list[str]


def exchange(caller: Caller, held: Sequence[Claim], sought: Sequence[Claim]) -> Outcome:
    caller.catch_up()
    claimed = unpack(Claimed, caller.call(Claims(tuple(held), (), tuple(sought))))
    if unsigned := set(claimed.unsigned) & set(held):
        deployment, signer = caller.terms.deployment, exchanges.signer(caller.state)
        signed = tuple(claims.sign(deployment, signer, claim) for claim in unsigned)
        caller.call(Claims(tuple(held), signed, ()))
    outcome = Outcome([], tuple(set(claimed.contested) & set(held)), [])
    subjects = {claim.subject for claim in sought}
    for each in claimed.found[: claims.MAX_FOUND]:
        try:
            if claims.unverified(each).subject in subjects:
                outcome.verified.append(_verify(caller, each))
        except ProtocolError:
            if caller.state.pending:
                raise
            outcome.problems.append(
                "a claim is not signed by the pinned keys of its device; see `ska peers`"
            )
        except (Refused, Damaged) as error:
            if caller.state.pending:
                raise
            outcome.problems.append(str(error))
    return outcome


def _verify(caller: Caller, signed: bytes) -> Claim:
    name = names.read_name(claims.unverified(signed).name.encode())
    if name in (names.SERVER, caller.state.name):
        raise Malformed
    if not _pin(caller, name):
        # First contact checks the peer's card, and the link is about to be needed.
        linking.open_link(caller, name)
    if not (pin := _pin(caller, name)):
        raise Malformed
    return claims.verify(caller.terms.deployment, name, Identity.decode(pin.identity), signed)


def _pin(caller: Caller, name: str) -> Pin | None:
    with caller.home.files() as files:
        return files.pin(name)
