"""Targets in calls: what an enrolled device can send, and what a lying server can reply."""

import itertools
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ska import Admin, Device
from ska.common.operator import authority_file
from ska.device import exchanges, linking
from ska.device.home.state import Recovery, State, Trust
from ska.device.refusals import NeverSent
from ska.errors import Refused, SkaError
from ska.protocol import admin, calls, envelope, labels, messages, operations, rejoin
from ska.protocol.claims import WIREGUARD, Claim, Claims
from ska.protocol.claims import sign as sign_claim
from ska.protocol.crypto.symmetric import seal, unseal
from ska.protocol.envelope import Receipt, Status
from ska.protocol.identity import Signed
from ska.protocol.messages import Header, Kind
from ska.protocol.reasons import Reason
from ska.protocol.scheme import Terms
from ska.protocol.structures import pack, unpack
from ska.protocol.sync import Output
from tests.core.support import answering, ask, change_state, opened, state_of
from tests.fuzz.lab import Case, Hang, Snapshot, StoreSnapshot, away
from tests.fuzz.signed import also_signed

_ANSWER_SECONDS = 10
_MOST_ANSWERS = 50
_CLAIM = Claim(WIREGUARD, "alice", bytes(range(32)))


class Heard(NamedTuple):
    """One call, with the home and the store as they were when it was sent."""

    request: bytes
    reply: bytes
    state: State
    home: Snapshot
    store: StoreSnapshot


class Act(NamedTuple):
    """One command, with the files that it started from and its first call of each kind."""

    run: Callable[[], object]
    before: list[Snapshot]
    heard: dict[str, Heard]
    replies: dict[str, list[bytes]]
    """All of each kind."""


def _open_call(lab, home, request):
    """Return the home's state, the message, the call's name and its plaintext."""
    state, message = state_of(home), lab.site.service.door.open(request).letter.message
    header, body = messages.unverified_header(message), messages.unverified_body(message)
    call = operations.decode(plaintext := calls.open_request(state.chain, header, body))
    return state, message, getattr(call, "request", operations.name(call)), plaintext


def _record(lab, home, run, *folders):
    act = Act(run, [Snapshot(each) for each in (Path(home, "state"), *folders)], {}, {})

    def record(request):
        state, message, name, plaintext = _open_call(lab, home, request)
        store, answer = StoreSnapshot(lab.site), lab.serve(request)
        chain, inner = state.chain, opened(lab.site, request, answer)[1]
        sealed = messages.consume_answer(chain.mac_key, message, inner)
        reply = unseal(chain.key, labels.REPLY, sealed, messages.request_digest(message))
        act.replies.setdefault(name, []).append(reply)
        act.heard.setdefault(
            name, Heard(plaintext, reply, state, Snapshot(Path(home, "state")), store)
        )
        return answer

    lab.answer = record
    run()
    lab.answer = lab.serve
    return act


def conversation(lab):
    """Have alice make each kind of call. Return the act that shows each."""
    alice, bob = lab.pair
    key_id, home = bob.session("alice").id, alice.home

    def record(use):
        return _record(lab, home, lambda: use(lab.open(home)))

    fetch = record(lambda device: device.collect("bob", key_id))
    bob.rekey()
    lab.site.enrol("carol").rekey()
    offer = record(lambda device: device.session("carol"))
    Path(home, "state/server.links").unlink()
    renew = record(lambda device: device.session())
    alice.sync()
    # As in a home of 0.1, which has neither a ticket nor an authority.
    change_state(home, recovery=Recovery(state_of(home).recovery.sealed_pass), trust=Trust())
    upgrade = record(lambda device: device.sync())
    rekey = record(lambda device: device.rekey())
    alice.session("bob"), bob.session("alice")
    sync = record(lambda device: device.sync({"bob": [Output("wireguard", "wg0", "fresh", "")]}))
    bob.claims([theirs := Claim(WIREGUARD, "bob", bytes(32))], [])
    claims = record(lambda device: device.claims([_CLAIM], [theirs._replace(name="")]))
    acts = {"lookup": offer, "offer": offer, "fetch": fetch, "renew": renew, "sync": sync}
    acts |= {"papers": upgrade, "cards": upgrade, "wrap keys": rekey, "rekey": rekey}
    acts["claims"] = claims
    assert {*acts, "admin"} == set(operations.NAMES.values())
    return acts


def administration(lab):
    """The same for each of an admin's requests."""
    site, (alice, bob) = lab.site, lab.pair
    alice.session("bob")
    for device, peer in ((alice, "bob"), (bob, "alice")):
        device.sync({peer: [Output("wireguard", "wg0", "fresh", "")]})
    home = site.use(site.invite("admin", role="admin")).home
    (desk := lab.scratch / "desk").mkdir()
    options = {"authority": shutil.copy(site.server.authority.path, desk / "key")}
    options |= {"clock": site.device_clock, "transport": site.wire}
    # A recorded reply then fits a rerun of its command.
    new_key, acts = authority_file.new_key(), {}
    lab.patch(authority_file, "new_key", lambda: new_key)
    for use in (
        lambda operator: operator.invite("carol", desk / "invite", role="inviter", prefix="gw"),
        lambda operator: operator.token("gw", desk / "token", uses=2),
        lambda operator: operator.tokens(),
        lambda operator: operator.revoke_token("gw"),
        lambda operator: operator.devices(),
        lambda operator: operator.tunnels(),
        lambda operator: operator.audit(),
        lambda operator: operator.group_add("vpn", ["alice"]),
        lambda operator: operator.group_allow("vpn", "default"),
        lambda operator: operator.group_lifetime("vpn", 60),
        lambda operator: operator.groups(),
        lambda operator: operator.confirm(),
        lambda operator: operator.authority.replace(),
        lambda operator: operator.authority.adopt(),
        lambda operator: operator.authority.unsigned(),
        lambda operator: operator.revoke("bob"),
    ):
        act = _record(lab, home, lambda use=use: use(Admin.open(home, **options)), desk)
        acts = dict.fromkeys(act.heard, act) | acts
    assert acts.keys() == admin.REQUESTS.keys()
    return acts


def _requests(lab, acts):
    def read(heard, kind, plaintext):
        heard.store.restore()
        chain = heard.state.chain
        device_id = messages.unverified_header(heard.state.pending.request).device_id
        header = Header(kind, device_id, chain.counter)
        sealed = seal(chain.key, labels.REQUEST, plaintext, header.encode(), os.urandom)
        request = messages.create(chain.mac_key, header, sealed)
        try:
            answer = ask(lab.site, device_id, chain.mac_key, request).answer
            reply = calls.consume_reply(chain, request, answer)
        except SkaError as error:
            raise AssertionError("an authentic call got no reply") from error
        if reply.reason:
            raise Refused(reply.reason)
        is_admin = isinstance(operations.decode(plaintext), operations.Administer)
        if is_admin and (failure := unpack(admin.Outcome, reply.result).failure):
            raise SkaError(failure.message)

    return {
        name: Case(
            partial(read, act.heard[name], Kind.REKEY if name == "rekey" else Kind.CALL),
            [act.heard[name].request],
        )
        for name, act in acts.items()
    }


@also_signed
def requests(lab):
    acts = conversation(lab)
    cases, state = _requests(lab, acts), acts["claims"].heard["claims"].state
    # A device signs a claim only in its second call.
    signed = sign_claim(Terms.decode(state.terms).deployment, exchanges.signer(state), _CLAIM)
    cases["claims"].seeds.insert(0, operations.encode(Claims((_CLAIM,), (signed,), ())))
    return cases


@also_signed
def admin_requests(lab):
    return _requests(lab, administration(lab))


def seal_reply(lab, chain, message, reply, request):
    body = seal(chain.key, labels.REPLY, reply, messages.request_digest(message), os.urandom)
    inner = messages.create_answer(chain.mac_key, message, Kind.REPLY, body)
    receipt = Receipt(Status.ANSWERED, int(1000 * lab.site.time.now()), b"", inner)
    return envelope.create_answer(envelope.door_key(chain.mac_key), request, receipt, os.urandom)


def _replying(lab, home, replies):
    """Return a server that knows only these replies. Each takes time, as a device would see it."""
    count, left = itertools.count(), {name: iter(each) for name, each in replies.items()}

    def answer(request):
        if next(count) > _MOST_ANSWERS:
            raise Hang
        lab.site.time.advance(_ANSWER_SECONDS)
        state, message, name, _ = _open_call(lab, home, request)
        if (reply := next(left.get(name, iter(())), None)) is None:
            away(request)
        return seal_reply(lab, state.chain, message, reply, request)

    lab.site.time.passed = 0
    return answer


def settle(device):
    """Settle the call that a crash left, and raise what its own process would have."""
    caller = device._caller()
    with caller.turn(60):
        if (pending := caller.state.pending) and isinstance(
            outcome := caller._settle(pending), SkaError
        ):
            raise outcome


def still_works(lab, home):
    """Whatever a server has said, the home opens and shows, and gives keys or names a cause."""
    lab.answer = away
    try:
        device = lab.open(home)
        status = device.status()
        json.dumps([status, peers := device.peers()], allow_nan=False)
    except SkaError as error:
        raise AssertionError("the server has damaged the home") from error
    assert not any("damaged" in each for each in status.problems)
    for peer in (None, *(each.name for each in peers)):
        with suppress(SkaError):
            device.session(peer)


def _reply(lab, name, act):
    """The server gives the input as often as it is asked."""
    home = act.before[0].folder.parent

    def read(plaintext):
        lies = {"rekey": (), name: itertools.repeat(plaintext)}
        lab.answer = _replying(lab, home, act.replies | lies)
        try:
            if name == "rekey":
                # A grant fits only the proposal that it answers.
                act.heard[name].home.restore()
                settle(lab.open(home))
            else:
                act.before[0].restore()
                with suppress(NeverSent):
                    if problems := getattr(act.run(), "problems", None):
                        raise SkaError(*problems)
        finally:
            still_works(lab, home)

    return Case(read, [act.heard[name].reply])


@also_signed
def replies(lab):
    return {name: _reply(lab, name, act) for name, act in conversation(lab).items()}


@also_signed
def cards(lab):
    """First contact by each kind of card, under a charter that is new to alice."""
    site, (alice, _) = lab.site, lab.pair
    site.use(site.admin().invite("carol", site.file()).file)
    site.use(site.server.token("gw", site.file(), uses=1).file, name="gw1")
    site.enrol("dave")
    site.execute("DELETE FROM warrants WHERE device = (SELECT id FROM devices WHERE name = 'dave')")
    site.server.authority.sign(dict(site.server.authority.unsigned()))
    alice.session("bob")
    site.use(site.invite("bob", replace=True))
    site.server.authority.replace()
    home, store = Snapshot(Path(alice.home, "state")), StoreSnapshot(site)

    def case(use):
        home.restore(), store.restore()
        return _reply(lab, "lookup", _record(lab, alice.home, lambda: use(lab.open(alice.home))))

    def replace(device):
        with device._caller().turn(60):
            linking.follow(device._caller(), "bob")

    return {
        "admin's": case(lambda device: device.session("carol")),
        "token's": case(lambda device: device.session("gw1")),
        "adopted": case(lambda device: device.session("dave")),
        "replacing": case(replace),
    }


@also_signed
def admin_replies(lab):
    """A list may have any number of pages, so here the server gives the input just once."""

    def read(name, act, plaintext):
        for snapshot in act.before:
            snapshot.restore()
        lie = {name: [plaintext, *act.replies[name][1:]]}
        lab.answer = _replying(lab, act.before[0].folder.parent, act.replies | lie)
        with suppress(NeverSent):
            json.dumps(act.run(), default=str, allow_nan=False)

    return {
        name: Case(partial(read, name, act), [act.heard[name].reply])
        for name, act in administration(lab).items()
    }


@also_signed
def rejoins(lab):
    """Both sides of a rejoin, for a stale copy of alice's home."""
    site, (alice, _) = lab.site, lab.pair
    home = shutil.copytree(alice.home, lab.scratch / "stale")
    alice.rekey()
    stale, store, state = Snapshot(home / "state"), StoreSnapshot(site), state_of(home)
    with suppress(Refused):
        lab.open(home).sync()
    waiting, applied = Snapshot(home / "state"), state_of(home).application.request
    key, device_id = rejoin.mac_key(state.recovery.secret), messages.unverified_header(applied)[1]
    request = unpack(rejoin.Request, messages.unverified_body(applied))
    ticket_key = site.directory.key(labels.TICKET_KEY)

    def send(counter, body):
        message = messages.create(key, Header(Kind.REJOIN, device_id, counter), body)
        answer = ask(site, device_id, state.chain.mac_key, message).answer
        return messages.consume_answer(key, message, answer)

    site.server.confirm(["alice"])
    grant = send(rejoin.APPLYING, pack(request))
    store.restore()
    opening = send(rejoin.OPENING, pack(rejoin.Request(request.ticket, b"", b"")))

    def waits(action):
        try:
            action()
        except Refused as refusal:
            if refusal.reason is not Reason.WAITING:
                raise

    def apply(body):
        store.restore()
        waits(partial(send, rejoin.APPLYING, body))

    def confirmed(**changes):
        apply(pack(request._replace(**changes)))
        site.server.devices()
        site.server.confirm(["alice"])

    def signed(data):
        confirmed(application=exchanges.signer(state).sign(labels.APPLICATION, data))

    def ticket(data):
        confirmed(ticket=seal(ticket_key, labels.TICKET, data, b"", os.urandom))

    def answered(counter, snapshot, use, data):
        def answer(sent):
            message = site.service.door.open(sent).letter.message
            if messages.unverified_header(message) != (Kind.REJOIN, device_id, counter):
                return lab.serve(sent)
            return answering(site, sent, messages.create_answer(key, message, Kind.REPLY, data))

        store.restore(), snapshot.restore()
        lab.answer = answer
        try:
            waits(partial(use, lab.open(home)))
        finally:
            still_works(lab, home)

    def catch_up(device):
        with device._caller().turn(60):
            device._caller().catch_up()

    return {
        "request": Case(apply, [pack(request)]),
        "application": Case(signed, [unpack(Signed, request.application).body]),
        "ticket": Case(ticket, [unseal(ticket_key, labels.TICKET, request.ticket, b"")]),
        "opening": Case(partial(answered, rejoin.OPENING, stale, Device.sync), [opening]),
        "grant": Case(partial(answered, rejoin.APPLYING, waiting, catch_up), [grant]),
    }
