"""The properties, and what must be remembered of a run to know when each one applies.

The judge learns of faults from the steps, never from the code under test. So a refusal is in order
only if the run has given it a cause.
"""

from dataclasses import dataclass, field
from itertools import count

from ska.device.calls import RENEWING_REKEY
from ska.errors import KeyUnavailable, Refused, Unavailable
from ska.protocol import keyid, prekeys
from ska.protocol.links import DEFAULT_LIFETIME
from ska.protocol.reasons import Reason
from tests.simulation.world import DAY, MINUTE

LIFETIME = DEFAULT_LIFETIME
_SYNC = 5 * MINUTE
_BACK_OFF = 30
_UNFINISHED = float("inf")
# An issuer that reaches the server leaves a link this long before its end, fetched or not.
_NEARLY_OVER = LIFETIME / 24 + _SYNC
_GRANTS = ("enrol", "rekey", "offer", "fetch", "renew")
_PAUSES = (Reason.SUSPENDED, Reason.PEER_SUSPENDED, Reason.WAITING)
_STALE = (Reason.STALE, Reason.CLONED, Reason.UNRECOGNISED, Reason.AHEAD)


class Violation(Exception):
    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


def require(holds, rule, detail):
    if not holds:
        raise Violation(rule, detail)


@dataclass
class Key:
    issuer: object
    collector: object
    """None for the server."""
    id: str
    value: bytes = field(repr=False)
    expires: float
    turn: int
    timely: bool
    """Whether its link was made by a right clock, so that `expires` is a true time."""
    promised: bool
    """P14: both ends had synced since the last upset."""
    issuer_synced: int
    covered: bool
    """P13: it must be collectable with no server."""
    collected: int = 0

    @property
    def link(self):
        return keyid.parse(self.id).link


@dataclass
class History:
    """Of one device. A *turn* orders events, and an *upset* is a fault that may void links."""

    syncs: list = field(default_factory=lambda: [1])
    last_sync: object = None
    upset: int = 0
    rekeyed: int = 0
    put_back: int = 0
    denied: int = 0
    reached_at: float = 0
    failed_at: float = 0
    misled: bool = False
    """It may have taken its time from a wrong server."""
    stepped: bool = False
    rebooted: bool = False
    ever_confused: bool = False
    revoked: bool = False
    stale: bool = False
    """Its home went back, and the server can tell."""
    witness: tuple | None = None
    heard: int = 0
    """It must know of each denial from before this turn."""
    links: dict = field(default_factory=dict)
    """The turn at which it last collected on each link."""
    floor: int = 0
    """The prekey of its last rekey by hand."""
    prekeys: dict = field(default_factory=dict)
    """Each prekey that it has held, and when it was first seen replaced."""

    @property
    def synced(self):
        return self.syncs[-1]

    def first_sync_after(self, turn):
        return next((each for each in self.syncs if each > turn), float("inf"))


class Judge:
    def __init__(self, time, site):
        self._time, self._site = time, site
        self._turns = count(2)
        self.of = {}
        self.keys = []
        self.decisions = [("founded", None, 0)]
        """Those that the store holds, the latest last."""
        self.halted = False
        self.went_back = 0
        self._unconfirmed = self._suspended = self._confirmed_by_a_wrong_clock = False
        self._upset = self._corrected = 0
        self._revoked_since, self._barred_since = {}, {}
        self._covered_until = {}
        self._values, self._leaves = set(), {}
        self._wrong_since = None
        self.clock_was_wrong = self.clock_was_wrong_for_a_day = False

    def turn(self):
        return next(self._turns)

    # What has happened

    def add(self, machine):
        wrong = bool(self._site.clock.skew)
        stepped = bool(machine.clock.skew)
        self.of[machine] = History(misled=wrong, stepped=stepped, ever_confused=wrong or stepped)
        self.of[machine].last_sync = machine.device and machine.read().contact.synced

    def decided(self, kind, machine=None):
        self.decisions = [*self.decisions, (kind, machine, self.turn())]
        if kind == "revocation":
            self.of[machine].revoked = True
            self._revoked_since.setdefault(machine, self._moment())

    @property
    def has_barred(self):
        return bool(self._barred_since)

    def barred(self, machines):
        """These, and no others, are in no group that may link."""
        for machine in machines ^ self._barred_since.keys():
            self.of[machine].upset = self.of[machine].denied = self.turn()
        self._barred_since = {at: self._barred_since.get(at, self._moment()) for at in machines}

    def enrolled(self, machine):
        self.decided("enrolment", machine)
        if machine.replaces:
            self.of[machine].upset = self.turn()
            self.decided("revocation", machine.replaces)

    def holds(self, kind, machine):
        return any(each[:2] == (kind, machine) for each in self.decisions)

    def store_changed(self, decisions, *, went_back):
        self.decisions, self._upset = decisions, self.turn()
        self._suspended = True
        if went_back:
            self.went_back, self._unconfirmed = self._upset, True
            self.halted = self._site.server.is_halted()
        revoked = [machine for kind, machine, _ in decisions if kind == "revocation"]
        self._revoked_since = {at: self._revoked_since.get(at, self._moment()) for at in revoked}
        for history in self.of.values():
            history.floor, history.stale = 0, history.stale and not went_back

    def confirmed(self, machines, *, everyone):
        if self.halted:
            self._upset = self.turn()
        for machine in machines:
            self.of[machine].upset, self.of[machine].stale = self.turn(), False
        if everyone or self.halted:
            self._unconfirmed = False
        self.halted = False
        for history in self.of.values():
            history.witness = None
        self._confirmed_by_a_wrong_clock |= bool(self._site.clock.skew)
        self.decided("confirmation")

    def home_put_back(self, machine, lost):
        """The server can tell only if it has answered a call that the copy knows nothing of."""
        history, back = self.of[machine], machine.read()
        next_call = back.prekey_number, back.chain.counter + bool(back.pending)
        unsure = back.application or (back.pending and back.pending.prekey) or self.went_back
        history.stale = not unsure and (lost.prekey_number, lost.chain.counter) > next_call
        history.upset = history.put_back = self.turn()
        history.witness, history.heard, history.floor, history.prekeys = None, 0, 0, {}
        history.misled, history.stepped = self.clock_was_wrong, history.ever_confused
        history.ever_confused = True
        history.last_sync = back.contact.synced

    def clock_stepped(self, machine):
        """`machine` is None for the server."""
        if machine:
            self.of[machine].stepped = self.of[machine].ever_confused = True
        elif self._site.clock.skew:
            self.clock_was_wrong = True
            self._wrong_since = self._wrong_since or self._time.now
            for history in self.of.values():
                history.misled = history.ever_confused = True
        else:
            self._corrected = self.turn()

    def time_passed(self, seconds):
        if self._wrong_since and not self._site.clock.skew and seconds > 2 * MINUTE:
            self._wrong_since = None
        if self._wrong_since and self._time.now - self._wrong_since >= DAY:
            self.clock_was_wrong_for_a_day, self._upset = True, self.turn()

    def rekeyed(self, machine, prekey):
        """`prekey` is None if the rekey by hand may be unfinished."""
        history = self.of[machine]
        history.rekeyed = self.turn()
        history.floor = prekey or history.floor

    def _synced(self, machine):
        history = self.of[machine]
        require(not history.stale, "P2", f"{machine}'s old home synced, and was not found stale")
        history.syncs.append(self.turn())
        history.misled = bool(self._site.clock.skew)
        history.stepped = history.rebooted = False
        history.heard = history.synced
        history.witness = history.witness if self.halted else self.decisions[-1]

    def watched(self, machine):
        self.of[machine].heard = self.turn()

    def agents_ran(self, issuer, collector):
        """P13: two thirds of a lifetime, less five minutes."""
        if self.is_settled(issuer, collector):
            self._cover(issuer, collector, self._time.now + LIFETIME * 2 / 3 - _SYNC)

    # The checks

    def answered(self, sender, answer):
        """See each answer as it leaves the server."""
        if self._unconfirmed or self.halted:
            self._look_for_halt()
        if answer.outcome != "ok":
            return
        what = f"the server answered {sender}'s {answer.operation}"
        require(sender not in self._revoked_since, "P11", f"{what} after its revocation")
        require(not (self.halted and answer.operation in _GRANTS), "P17", f"{what} while halted")
        if answer.operation == "enrol":
            self.enrolled(sender)

    def step_ended(self):
        self._look_for_halt()

    def reached(self, machine):
        history = self.of[machine]
        history.reached_at = self._time.now
        history.misled |= bool(self._site.clock.skew)
        if history.witness and history.witness not in self.decisions:
            require(self.halted, "P17", f"{machine} showed a lost decision, and nothing halted")

    def _look_for_halt(self):
        halted = self._site.server.is_halted()
        require(halted or not self.halted, "P17", "a halt ended with no confirmation")
        if halted and not self.halted:
            # Only the clock orders a confirmation that the store has lost, and a later one.
            excused = self.went_back and self._confirmed_by_a_wrong_clock
            require(self._unconfirmed or excused, "P17", "the server halted with no new cause")
            self.halted, self._upset = True, self.turn()

    def failed(self, machine, error, *, troubled):
        """Every error must name a cause that the run has given."""
        text, history = f"{machine}: {error}", self.of[machine]
        require("typo" not in text, "typo", text)
        require(troubled or isinstance(error, Refused | Unavailable | KeyUnavailable), "P9", text)
        reason = getattr(error, "reason", None)
        if machine.device and reason in (*_STALE, Reason.WAITING):
            require(history.put_back or self.went_back, "P9", text)
            history.upset = self.turn()
        if reason in (Reason.SUSPENDED, Reason.PEER_SUSPENDED):
            require(self._suspended, "cause", text)
        if reason in (Reason.REVOKED, Reason.REPLACED) and machine.device:
            require(history.revoked, "P17", text)
        require(reason not in (Reason.CARD, Reason.UNSIGNED), "cause", text)
        if reason is Reason.DENIED:
            require(any(each.denied for each in self.of.values()), "cause", text)
        if reason in (Reason.PEER_REVOKED, Reason.PEER_REPLACED, Reason.IDENTITY):
            require(any(each.revoked for each in self.of.values()), "cause", text)

    def is_spent(self, key):
        """A home that went back unseen gives a leaf again, which serves only one of its keys."""
        return any(each.collected for each in self._leaves[keyid.parse(key.id)[:2]])

    def issued(self, issuer, collector, key, *, troubled):
        require(not {key.id, key.reveal()} & self._values, "P2", f"{issuer} issued a key twice")
        self._values |= {key.id, key.reveal()}
        self._check_release(issuer, collector, troubled)
        now, until = self._time.now, self._cover_of(issuer, collector)
        (link, leaf, *_), skew = keyid.parse(key.id), self._site.clock.skew
        earlier = self._leaves.setdefault((link, leaf), [])
        went_back = not earlier or self.of[issuer].put_back > earlier[-1].turn
        require(went_back, "P2", f"{issuer} used a leaf twice")
        settled = self.is_settled(issuer, collector)
        if settled and not self._is_confused(issuer):
            require(key.expires_at > now - 2, "P14", f"{issuer} issued an expired key")
        if collector and settled and self.of[collector].rekeyed < self.of[issuer].synced:
            self._check_prekey(issuer, collector, link)
        self.keys.append(
            Key(
                *(issuer, collector, key.id, key.reveal(), key.expires_at, self.turn()),
                timely=not skew and (settled or not self.clock_was_wrong),
                promised=settled,
                issuer_synced=self.of[issuer].synced,
                covered=now < until and self.of[issuer].reached_at < until - _NEARLY_OVER,
            )
        )
        earlier.append(self.keys[-1])
        return self.keys[-1]

    def not_issued(self, issuer, collector, error, *, troubled):
        if self._is_confused(issuer) and troubled:
            return
        text = f"{issuer} gave no key for {collector or 'the server'}: {error}"
        covered = self._time.now < self._cover_of(issuer, collector)
        require(not covered or self._is_confused(issuer), "P13", text)
        if not troubled and self.is_settled(issuer, collector):
            told = self.is_ahead_of(issuer, collector) and "`ska rekey`" in text
            require(told, self._mending(), text)

    def collected(self, key, value, *, troubled):
        collector, issuer = key.collector, key.issuer
        require(value == key.value, "P1", f"{collector} and {issuer} differ on a key")
        if key.collected:
            went_back = self.of[collector].put_back if collector else self.went_back
            require(went_back > key.collected, "P2", f"{collector} collected a key twice")
        if collector:
            self._check_release(collector, issuer, troubled)
            self.of[collector].links[key.link] = self.turn()
        else:
            require(issuer not in self._revoked_since, "P11", f"the server took {issuer}'s key")
            require(not self.halted, "P17", "the server gave a key while halted")
        key.collected = self.turn()
        if collector and key.promised and key.issuer_synced > self._last_change(issuer, collector):
            self._cover(issuer, collector, key.expires - 2)

    def not_collected(self, key, error, *, troubled):
        collector, issuer = key.collector, key.issuer
        over = self._time.now >= key.expires - 2 or not key.timely
        if self.is_spent(key) or over or self._is_denied(issuer, collector):
            return
        if self._site.clock.skew or (collector and self._is_confused(collector)):
            return
        text = f"{collector or 'the server'} could not collect from {issuer}: {error}"
        if key.turn > self._last_upset(issuer, collector):
            require(not key.covered, "P13", text)
            require(troubled or not key.promised, self._mending(), text)
        if collector and not self.clock_was_wrong_for_a_day:
            history = self.of[collector]
            ended = max(history.denied, self.of[issuer].denied)
            fetched = not (ended or history.put_back) and key.link in history.links
            paused = getattr(error, "reason", None) in (*_PAUSES, *_STALE)
            require(paused or not fetched, "P13", text)

    def must_enrol(self, machine, invited, *, is_good):
        if self.halted or invited < self._upset or self.of[machine].revoked:
            return False
        return self.holds("enrolment", machine) or (is_good and not self.clock_was_wrong)

    def knows_spent(self, machine):
        return self.halted or self.holds("enrolment", machine)

    def inspected(self, machine, *, whole):
        """Look into a home after it has called. `whole` is after an undisturbed `sync`."""
        history, state, now = self.of[machine], machine.read(), self._time.now
        contact = state.contact
        # A rekey by hand that was cut short takes effect when a later call settles it.
        rekeying = bool(state.pending and state.pending.operation == RENEWING_REKEY)
        if contact.synced != history.last_sync and contact.synced.boot:
            history.last_sync = contact.synced
            self._synced(machine)
        if rekeying or history.rekeyed == _UNFINISHED:
            history.rekeyed = _UNFINISHED if rekeying else self.turn()
        if contact.failure:
            history.failed_at = now
        self._check_prekeys(machine, state, whole)

    def _check_prekeys(self, machine, state, synced):
        """P16, by what a thief of the home would find."""
        history, now = self.of[machine], self._time.now
        for prekey in state.prekeys:
            secret, replaced = prekey.keys[0].reveal(), prekey.number < state.prekey_number
            number, since = history.prekeys.get(secret, (prekey.number, None))
            require(number == prekey.number, "P16", f"{machine}'s rekey kept its KEM keys")
            history.prekeys[secret] = number, since or (now if replaced else None)
            if synced and since and not machine.clock.skew and not history.ever_confused:
                # Running time that a reboot loses was never saved.
                kept = now - max(since, machine.clock.booted)
                require(kept <= LIFETIME, "P16", f"{machine} kept a replaced prekey for too long")
        if synced and not self.halted and not self.clock_was_wrong:
            require(now - state.keyed.server <= DAY + MINUTE, "P16", f"{machine} did not rekey")

    def _check_prekey(self, issuer, collector, link):
        outgoing = issuer.read(collector.name).outgoing
        require(
            outgoing.id == link and outgoing.prekey >= self.of[collector].floor,
            "P16",
            f"{issuer} still issues to a prekey that {collector} replaced by hand",
        )

    def _check_release(self, machine, peer, troubled):
        """A device has given out a key that it shares with `peer`."""
        history, now = self.of[machine], self._time.now
        in_touch = not troubled and now - history.failed_at > _BACK_OFF
        require(not (history.stale and in_touch), "P2", f"{machine}'s stale home gave a key")
        if not (denials := self._denials(machine, peer)):
            return
        turn, at = min(denials)
        since = now - at
        text = f"{machine} gave a key for {peer} {since:.0f} s after a denial"
        require(history.heard < turn, "P12", f"{text}, though it had been told")
        require(since <= _SYNC + 3 or not in_touch, "P12", text)
        excused = history.ever_confused and machine.clock.booted > at
        require(since <= LIFETIME + _SYNC or excused, "P11", text)

    def _denials(self, machine, peer):
        found = [self._revoked_since.get(peer)]
        if peer and self.holds("enrolment", peer):
            found += [self._barred_since.get(machine), self._barred_since.get(peer)]
        return list(filter(None, found))

    def is_ahead_of(self, issuer, collector):
        """Whether the issuer holds a prekey that both its owner and the store have lost.

        It never goes back to a lower number, so it must wait for the owner's next rekey.
        """
        if not (collector and self.went_back and self.of[collector].put_back):
            return False
        pin = issuer.pin(collector.name)
        known = prekeys.unverified(pin.prekey).number if pin and pin.prekey else 0
        return known > collector.read().prekey_number

    def _moment(self):
        return self.turn(), self._time.now

    def _mending(self):
        return "P15" if self.clock_was_wrong else "P14"

    def _is_confused(self, machine):
        """Whether it cannot know the time."""
        history = self.of[machine]
        return history.misled or (history.stepped and history.rebooted)

    def _is_denied(self, one, other):
        if other and (self.of[other].revoked or {one, other} & self._barred_since.keys()):
            return True
        return self.of[one].revoked

    def _last_upset(self, *machines):
        return max([self._upset, *(self.of[machine].upset for machine in machines if machine)])

    def _last_change(self, *machines):
        rekeys = (self.of[machine].rekeyed for machine in machines if machine)
        return max(self._last_upset(*machines), *rekeys)

    def is_settled(self, issuer, collector):
        """Whether the collector and then the issuer have synced since the last upset."""
        if self.halted or self._site.clock.skew or self._is_denied(issuer, collector):
            return False
        ours, theirs = self.of[issuer], self.of[collector or issuer]
        upset = self._last_upset(issuer, collector)
        if ours.misled or theirs.misled or min(ours.synced, theirs.synced) < self._corrected:
            return False
        return not upset or ours.synced >= theirs.first_sync_after(upset)

    def _cover(self, issuer, collector, until):
        until = max(until, self._cover_of(issuer, collector))
        self._covered_until[issuer, collector] = self.turn(), until

    def _cover_of(self, issuer, collector):
        """Until when the pair has a fetched link."""
        turn, until = self._covered_until.get((issuer, collector), (0, 0))
        if self._is_denied(issuer, collector) or self._site.clock.skew or turn < self._corrected:
            return 0
        return until if turn > self._last_change(issuer, collector) else 0
