"""Taking up an authority that was made after the device enrolled, and following its charters."""

from collections.abc import Sequence
from contextlib import suppress

from ska.common.documents import Damaged
from ska.device import cards
from ska.device.calls import Caller
from ska.device.home.folder import card_change, state_change
from ska.device.home.links import GONE
from ska.device.home.state import Trust
from ska.errors import InputError, Refused
from ska.protocol import trust
from ska.protocol.operations import AskCards, Cards
from ska.protocol.reasons import Reason
from ska.protocol.structures import pack, unpack
from ska.protocol.trust import Card, Charter

_PAGE = 100


def catch_up(caller: Caller) -> None:
    """Call it when a sync has shown that the server's charter is later than this home's card."""
    state = caller.state
    found = _ask(caller, [state.name])
    own, [card] = state.trust, found.cards
    if not own.charter:
        if not (card and found.charters):
            return
        own = Trust(pack(trust.first_charter(caller.terms.deployment, found.charters[0])))
    own = cards.followed(own, found.charters)
    objection = _objection(own, card, state.name, state.fingerprint)
    if not state.trust.charter and (objection := objection or _contradiction(caller, own)):
        problem = (
            f"the key server offers an authority whose card for {objection} is not the right one, "
            "so this device goes on with its pins alone; tell the operator"
        )
        caller.save(caller.state._replace(trust=state.trust._replace(problem=problem)))
        return
    kept = card_change(card) if card and not objection else {}
    state = caller.state._replace(trust=own._replace(checked=cards.charter_number(own), problem=""))
    with caller.home.files() as files:
        files.save(state_change(state) | kept)
    caller.state = state


def confirm(caller: Caller, fingerprint: bytes) -> bool:
    """Return whether it was unconfirmed."""
    own = caller.state.trust
    if not own.charter:
        raise InputError(
            own.problem
            or "this device has no authority yet; run `ska authority adopt` for the "
            "server, and then try again"
        )
    if unpack(Charter, own.charter).origin != fingerprint:
        raise Refused(
            Reason.CARD,
            "this device has adopted an authority with another fingerprint; compare yours with "
            "`ska authority show`, and if it is right the key server has lied, so enrol anew",
        )
    caller.save(caller.state._replace(trust=own._replace(confirmed=True)))
    return not own.confirmed


def _ask(caller: Caller, names: Sequence[str]) -> Cards:
    number = cards.charter_number(caller.state.trust)
    found = unpack(Cards, caller.call(AskCards(tuple(names), number)))
    return found._replace(cards=(*found.cards, *[None] * len(names))[: len(names)])


def _objection(own: Trust, card: Card | None, name: str, fingerprint: bytes) -> str:
    try:
        cards.check(own, card, name, fingerprint)
    except Refused:
        return name
    return ""


def _contradiction(caller: Caller, own: Trust) -> str:
    """A revoked peer's name may have passed to another device, and its pin stays shut."""
    pins = {}
    with caller.home.files() as files:
        for name in files.pinned():
            with suppress(Damaged):
                pin, verdict = files.pin(name), files.links(name).verdict
                if pin and not pin.revoked and verdict not in GONE:
                    pins[name] = pin.fingerprint
    names = list(pins)
    for start in range(0, len(names), _PAGE):
        page = names[start : start + _PAGE]
        for name, card in zip(page, _ask(caller, page).cards, strict=True):
            if card and _objection(own, card, name, pins[name]):
                return name
    return ""
