"""Each reason that the protocol gives for a no, in words for the user."""

from ska.errors import KeyUnavailable, Refused, SkaError, Unavailable
from ska.protocol.reasons import Reason

_ENROL_AGAIN = "have it revoked, and enrol a new home with a new invite"

_REFUSED = {
    Reason.SPENT: "this invite was already used; if not by you, have the device revoked. "
    "Ask for a new invite",
    Reason.EXPIRED: "this invite has expired; ask for a new one",
    Reason.REVOKED: "this device or its invite was revoked; "
    "ask for a new invite and enrol a new home",
    Reason.SUSPENDED: "this device is suspended, as the key server was restored from a backup; "
    "ask its operator to run `ska confirm`",
    Reason.SCHEME: "the key server does not allow this device's scheme; "
    "ask for a new invite and enrol a new home",
    Reason.CLONED: f"a copy of this home has called the key server; {_ENROL_AGAIN}",
    Reason.STALE: f"this home is an old copy, or a copy of it is in use; {_ENROL_AGAIN}",
    Reason.AHEAD: f"the key server has fallen too far behind this device; {_ENROL_AGAIN}",
    Reason.MALFORMED: "the key server could not use the request; update SKA on both ends",
    Reason.UNKNOWN_PEER: "{peer} is unknown, revoked, not yet enrolled, or in none of this "
    "device's groups; check the name against `ska devices` on the server",
    Reason.IDENTITY: "{peer}'s keys differ from the pinned ones; if it enrolled again, get "
    "its fingerprint from `ska status` there, and run `ska peers --repin {peer} FINGERPRINT`",
    Reason.STRENGTH: "only one of this device and {peer} has a post-quantum scheme, and such "
    "devices never link; enrol both with post-quantum schemes",
    Reason.CLOCK: "the clocks of this device, {peer} and the key server disagree; set them by NTP",
    Reason.LIFETIME: "the link with {peer} lives longer than the key server now allows; "
    "have the issuer run `ska rekey`",
}
_TRY_AGAIN = {
    Reason.VAULT: "the key server cannot reach its vault; nothing is lost, so try again later",
    Reason.LIMIT: "this device has as many open links as the key server allows; "
    "try again when some have expired, or have max_links raised",
    Reason.DUPLICATE: "the new link's id is taken; try again",
}


class NeverSent(Unavailable):
    """No connection was made, so no server has seen the request."""


class KeysChanged(Unavailable):
    """`ska rotate` came between asking for the wrap keys and using them."""


def explain(reason: Reason, peer: str) -> SkaError:
    if reason is Reason.TERMS:
        return KeysChanged("the key server's wrap keys have just changed; try again")
    if reason is Reason.UNKNOWN_LINK:
        return KeyUnavailable(
            f"{peer} has no live link for that key id; it is mistyped, expired or for another "
            f"device, so check it or ask for a new key. If new keys fail too, have {peer} run "
            "`ska rekey`"
        )
    if reason in _TRY_AGAIN:
        return Unavailable(_TRY_AGAIN[reason])
    words = _REFUSED.get(reason, "the key server refused for a reason unknown here; update SKA")
    return Refused(reason, words.format(peer=peer))
