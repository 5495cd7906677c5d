"""Each reason that the protocol gives for a no, in words for the user."""

from ska.device.home.state import State
from ska.errors import KeyUnavailable, Refused, SkaError, Unavailable
from ska.protocol.reasons import Reason

FINAL = (Reason.REVOKED, Reason.REPLACED, Reason.CLONED, Reason.STALE)
"""After these, a home's links are erased."""
PAUSING = (*FINAL, Reason.SUSPENDED, Reason.SCHEME, Reason.SILENT)
"""After these, a home gives no keys until the server takes it back."""
REJOINABLE = (Reason.CLONED, Reason.STALE, Reason.AHEAD, Reason.UNRECOGNISED)

_REJOIN = "run `ska sync` to ask to rejoin"
_REPIN = (
    "get its fingerprint from `ska status` there, and run `ska peers --repin {peer} FINGERPRINT`"
)
_REFUSED = {
    Reason.SPENT: "this invite was already used; if not by you, have the device revoked. "
    "Ask for a new invite",
    Reason.EXPIRED: "this invite has expired; ask for a new one",
    Reason.REVOKED: "this device or its invite was revoked; "
    "ask for a new invite and enrol a new home",
    Reason.REPLACED: "this device was replaced by another of its name; "
    "if this machine should have the name, ask for an invite made with --replace",
    Reason.SILENT: "this device has expired, as it was silent for longer than its token allows; "
    "enrol a new home",
    Reason.NAME: "another device or invite has that name; choose another with --name",
    Reason.USED_UP: "this token has no uses left; ask for a new one",
    Reason.PEER_REPLACED: "{peer} was replaced, and no confirmed authority has told this "
    "device so; run `ska authority confirm FINGERPRINT` here, or " + _REPIN,
    Reason.UNSIGNED: "{peer} has no card from the authority; "
    "ask the operator to run `ska authority sign {peer}=FINGERPRINT`",
    Reason.CARD: "the key server's keys for {peer} are not those that the authority has "
    "vouched for, so the server may be lying; tell its operator",
    Reason.SUSPENDED: "this device is suspended, as the key server was restored from a backup; "
    "ask its operator to run `ska confirm`",
    Reason.SCHEME: "the key server does not allow this device's scheme; "
    "ask for a new invite and enrol a new home",
    Reason.CLONED: "this home is stale, as a copy of it has called the key server; "
    f"if that copy is a thief's, have the device revoked, and else {_REJOIN}",
    Reason.STALE: "this home is stale: it is an old copy, or a copy of it is in use; "
    f"if that copy is a thief's, have the device revoked, and else {_REJOIN}",
    Reason.AHEAD: f"the key server has fallen too far behind this device; {_REJOIN}",
    Reason.UNRECOGNISED: "the key server does not recognise this device, as its store has lost "
    f"the record; {_REJOIN}",
    Reason.MALFORMED: "the key server could not use the request; update SKA on both ends",
    Reason.LIBOQS: "the key server's liboqs disagrees with this device's on a KEM of its scheme, "
    "as versions before and from 0.16 do on FrodoKEM; install the same version of liboqs on both "
    "(`ska schemes` shows it)",
    Reason.UNKNOWN_PEER: "{peer} is unknown, revoked, not yet enrolled, or in no group that this "
    "device may link with; check the name against `ska devices` on the server",
    Reason.PEER_REVOKED: "{peer} was revoked; if it has enrolled again, " + _REPIN,
    Reason.PEER_SUSPENDED: "{peer} is suspended, as the key server was restored from a backup; "
    "ask its operator to run `ska confirm`",
    Reason.DENIED: "this device and {peer} may no longer link; ask the key server's operator",
    Reason.IDENTITY: "{peer}'s keys differ from the pinned ones; if it enrolled again, " + _REPIN,
    Reason.STRENGTH: "only one of this device and {peer} has a post-quantum scheme, and such "
    "devices never link; enrol both with post-quantum schemes",
    Reason.CLOCK: "the key server's clock is stepping, or its nodes' clocks disagree; "
    "have them set by NTP",
}
_TRY_AGAIN = {
    Reason.VAULT: "the key server cannot use its vault; nothing is lost, so try again later",
    Reason.LIMIT: "this device has as many open links as the key server allows; "
    "try again when some have expired, or have max_links raised",
    Reason.DUPLICATE: "the new link's id is taken; try again",
    Reason.DAMAGED: "a record that this needs is damaged in the key server's store; "
    "its operator finds the remedy in `ska audit`",
}


class NeverSent(Unavailable):
    """No connection was made, so no server has seen the request."""


class KeysChanged(Unavailable):
    """Keys or settings changed between asking for them and using them."""


class Halted(Unavailable):
    """The server's store went back in time, and it grants nothing until its operator confirms."""


class OutOfTime(Unavailable):
    def __init__(self) -> None:
        super().__init__("the sync ran out of time with more to hear; run `ska sync` to finish it")


def explain(reason: Reason, peer: str) -> SkaError:
    if reason in (Reason.TERMS, Reason.LIFETIME):
        return KeysChanged("the key server's keys or settings have just changed; try again")
    if reason is Reason.PREKEY:
        return KeysChanged(
            f"the link with {peer} was made for keys that have since been replaced; run `ska sync` "
            f"at both ends, and take a new key; if that fails too, run `ska rekey` on {peer}, "
            f"then `ska peers --repin {peer} FINGERPRINT` here"
        )
    if reason is Reason.HALTED:
        return Halted(
            "the key server has halted, as its store went back in time; "
            "ask its operator to run `ska confirm`"
        )
    if reason is Reason.UNKNOWN_LINK:
        return KeyUnavailable(
            f"{peer} has no live link for that key id: the link has expired, a restore or a rejoin "
            "has voided it, or the id is for another device; ask for a new key"
        )
    if reason in _TRY_AGAIN:
        return Unavailable(_TRY_AGAIN[reason])
    words = _REFUSED.get(reason, "the key server refused for a reason unknown here; update SKA")
    return Refused(reason, words.format(peer=peer))


def of_device(state: State) -> SkaError:
    """Explain why the server last refused the device as a whole."""
    reason = state.contact.standing or Reason.OTHER
    if state.application and reason not in (Reason.REVOKED, Reason.REPLACED):
        from ska.protocol import messages, rejoin

        code = rejoin.code(messages.request_digest(state.application.request))
        cause = "is stale" if reason in FINAL else "is not recognised"
        return Refused(
            Reason.WAITING,
            f"this device {cause}, has asked to rejoin, and is waiting; ask the key server's "
            f"operator to run `ska confirm {state.name}` (request {code})",
        )
    if reason in REJOINABLE and not state.recovery.ticket:
        cause = str(explain(reason, "")).partition(";")[0]
        return Refused(reason, f"{cause}; it has no ticket, so have it revoked and invited again")
    return explain(reason, "")
