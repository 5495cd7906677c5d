"""The device: it enrols, syncs, links, rekeys and rejoins."""

import os
import ssl
import tempfile
import time
from dataclasses import dataclass, field

import httpx

from . import links, protocol, trust
from .notation import (
    combine,
    derive,
    digest,
    each,
    encapsulate,
    generate,
    join,
    listed,
    many,
    name,
    need,
    optional,
    public,
    seal,
    sign,
    sized,
    split,
    text,
    u64,
)

CARD = optional(listed(split, bytes))
FINDING = listed(name, optional(text), u64, many(u64), many(u64), many(u64), u64)
ROUTE = optional(listed(many(text), bytes, bytes, bytes))
RESULTS = {
    "sync": listed(many(FINDING), many(name), bytes, u64, ROUTE, u64),
    "lookup": listed(bytes, bytes, u64, CARD, split),
    "offer": sized(32),
    "fetch": listed(sized(0), bytes, sized(32)),
    "cards": listed(many(CARD), split),
    "papers": listed(listed(bytes, bytes), bytes),
    "renew": protocol.read_span,
    "wrap keys": split,
    "rekey": bytes,
    "admin": listed(optional(listed(text, text)), bytes),
}


def post(route, request):
    """By the first row of protocol.md's table of transports, to the first URL."""
    context = ssl.create_default_context(cadata=route.ca.decode())
    context.check_hostname = False
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    with tempfile.NamedTemporaryFile() as file:
        file.write(route.credential)
        file.flush()
        context.load_cert_chain(file.name)
    url = route.urls[0] + "/v2/messages"
    response = httpx.post(url, content=request, verify=context, trust_env=False, timeout=60)
    return response.raise_for_status().content


@dataclass
class Peer:
    pin: protocol.Identity | None = None
    prekey: tuple = (0, None)
    verdict: str | None = None
    outgoing: links.Link | None = None
    incoming: dict = field(default_factory=dict)

    @property
    def pinned(self):
        return protocol.fingerprint(self.pin) if self.pin else b""


class Device:
    def __init__(self, file, own_name=None):
        """Enrol with an invite, or with a token and a name."""
        invite = protocol.read_invite(file)
        self.terms, self.route, self.stamp, self.peers = invite.terms, invite.route, b"", {}
        _, _, kems, signatures = invite.terms.scheme
        self.prekeys, self.signing = {0: generate(kems)}, generate(signatures)
        keys = each(public, kems, self.prekeys[0]), each(public, signatures, self.signing)
        self.identity = protocol.Identity(kems, signatures, *keys)
        self.fingerprint = protocol.fingerprint(self.identity)
        if invite.prefix:
            self.terms = protocol.token_terms(invite.terms, own_name, self.fingerprint)
        self.charter, warrants, voucher, _, _ = invite.vouching
        attestation = trust.attest(
            voucher, self.terms.deployment, self.terms.name, self.fingerprint
        )
        self.card = [warrants, attestation]

        mac_key = derive(invite.secret, "ska/v1 invite mac key")
        started = protocol.propose(self.terms, invite.wrap_keys)
        head = protocol.header(protocol.ENROL, invite.terms.device_id, 0)
        body = join(self.identity, started[0], attestation, self.terms.name)
        sent = protocol.message(mac_key, head, body)
        grant = protocol.reply_body(mac_key, sent, self.send(sent, mac_key, invite.pass_))
        self.start_chain(0, invite.secret, started, grant)

    def start_chain(self, counter, prior, started, grant):
        self.keys = protocol.accept(self.terms, self.fingerprint, prior, *started, grant)
        self.counter, self.chain_key = counter, self.keys.chain_key
        self.peers["server"] = Peer(outgoing=links.Link(self.keys.span, self.keys.link_key, True))

    def sign(self, label, *fields):
        return sign(self.identity.signatures, self.signing, label, join(*fields))

    def send(self, message, mac_key=None, pass_=None):
        """The message that answers this one, or the status that answers a watch."""
        mac_key, pass_ = mac_key or self.keys.mac_key, pass_ or self.keys.pass_
        request = protocol.envelope(mac_key, pass_, self.stamp, message)
        receipt = protocol.open_answer(mac_key, request, post(self.route, request))
        status, self.time_ms, self.stamp, answer = receipt
        need(status in (["answered"] if message else ["changed", "quiet"]), status)
        return answer or status

    def call(self, operation, *arguments):
        kind = protocol.REKEY if operation == "rekey" else protocol.CALL
        head = protocol.header(kind, self.terms.device_id, self.counter)
        body = seal(self.chain_key, "ska/v1 request", join(operation, arguments), head)
        sent = protocol.message(self.keys.mac_key, head, body)
        reply = protocol.reply_body(self.keys.mac_key, sent, self.send(sent))
        outcome, _, result = protocol.open_reply(self.chain_key, sent, reply)
        self.counter += 1
        self.chain_key = derive(self.chain_key, "ska/v1 next chain key")
        need(outcome == "ok", outcome)
        return RESULTS[operation](result)

    def new_prekey(self, latest):
        """Its number, its private keys and its signed form."""
        number, seeds = links.next_prekey_number(latest, self.time_ms), generate(self.identity.kems)
        keys = each(public, self.identity.kems, seeds)
        return (
            number,
            seeds,
            self.sign("ska/v2 prekey", self.terms.deployment, self.fingerprint, number, keys),
        )

    def propose(self, wrap_keys):
        self.terms = protocol.with_wrap_keys(self.terms, wrap_keys)
        return protocol.propose(self.terms, wrap_keys)

    def rekey(self):
        """The daily rekey, which keeps links."""
        started = self.propose(self.call("wrap keys"))
        number, self.prekeys[number], signed = self.new_prekey(max(self.prekeys))
        prior = derive(self.chain_key, "ska/v1 rekey secret")
        grant = self.call("rekey", started[0], signed, False)
        self.start_chain(self.counter, prior, started, grant)

    def renew(self):
        chain_key, span = self.chain_key, self.call("renew")
        key = derive(chain_key, "ska/v1 server link", span)
        self.peers["server"].outgoing = links.Link(span, key, True)

    def apply_to_rejoin(self):
        """R1 and R2, as a stale home. Returns the request's code, and a function that tries R3."""
        mac_key = derive(self.keys.recovery, "ska/v2 rejoin mac key")

        def message(counter, *fields):
            head = protocol.header(protocol.REJOIN, self.terms.device_id, counter)
            return protocol.message(mac_key, head, join(self.keys.ticket, *fields))

        def ask(sent):
            return protocol.reply_body(mac_key, sent, self.send(sent))

        def finish():
            self.start_chain(0, self.keys.recovery, started, ask(sent))
            self.peers["server"].outgoing = None

        wrap_keys, latest = split(ask(message(0, b"", b"")), split, u64)
        number, seeds, signed = self.new_prekey(max(latest, *self.prekeys))
        self.prekeys, started = {number: seeds}, self.propose(wrap_keys)
        self.peers = {known: Peer(peer.pin, peer.prekey) for known, peer in self.peers.items()}
        application = self.sign("ska/v2 application", signed, False, started[0], [self.card], b"")
        sent = message(1, self.identity, application)
        return protocol.message_digest(sent)[:8].hex(), finish

    def peer(self, peer_name):
        return self.peers.setdefault(peer_name, Peer())

    def statement(self, peer_name):
        peer = self.peer(peer_name)
        outgoing = [peer.outgoing] if peer.outgoing else []
        held = [
            [[link.id, link.span.expires, link.fetched] for link in direction]
            for direction in (outgoing, peer.incoming.values())
        ]
        return [peer_name, peer.pinned, *held, []]

    def sync(self, *names):
        walk, to_fetch = b"", []
        while True:
            statements = [self.statement(peer_name) for peer_name in names]
            route = digest("ska/v2 route", *self.route[:3])
            result = self.call("sync", "second reading", int(time.time()), statements, walk, route)
            findings, changed, walk, oldest, route, charter = result
            for peer_name, *finding in findings:
                to_fetch += [(peer_name, link_id) for link_id in self.heed(peer_name, *finding)]
            latest = max(self.prekeys)
            self.prekeys = {n: keys for n, keys in self.prekeys.items() if n >= min(oldest, latest)}
            self.route = protocol.Route(*route) if route else self.route
            names = {*changed, *(self.peers if walk else ())}
            if not names:
                break
        if charter > self.charter.number:
            [card], later = self.call("cards", [self.terms.name], self.charter.number)
            self.charter, self.card = trust.follow(self.charter, later), card
            trust.check_card(self.charter, self.terms.name, self.fingerprint, *card)
        for peer_name, link_id in dict.fromkeys(to_fetch):
            self.fetch(peer_name, link_id)

    def heed(self, peer_name, verdict, floor, fetched, unfetched, to_fetch, _lifetime):
        """Act on a finding, and return the links to fetch."""
        peer = self.peers[peer_name]
        peer.verdict, link = verdict, peer.outgoing
        if verdict in ("peer revoked", "peer replaced", "denied"):
            peer.outgoing, peer.incoming = None, {}
        if verdict == "peer replaced":
            self.lookup(peer_name, replacing=peer.pinned)
        if link and not verdict:
            link.fetched = link.id in fetched
            # A new offer always brings the latest prekey, so the link is to the one held.
            if link.id not in fetched + unfetched or peer.prekey[0] < floor:
                peer.outgoing = None
        return to_fetch

    def lookup(self, peer_name, replacing=None):
        """The peer, pinned and with its latest prekey, and the lifetime of a new link."""
        peer = Peer() if replacing else self.peer(peer_name)
        result = self.call("lookup", peer_name, peer.pinned, peer.prekey[0], self.charter.number)
        identity, prekey, lifetime, card, later = result
        if not peer.pin:
            need(card, "unsigned")
            self.charter = trust.follow(self.charter, later)
            replaced = trust.check_card(
                self.charter, peer_name, protocol.fingerprint(identity), *card
            )
            need(not replacing or replacing in replaced, "card")
            peer.pin = protocol.read_identity(identity)
            peer.prekey = 0, peer.pin.kem_keys
        if prekey:
            peer.prekey = max(
                peer.prekey, links.check_prekey(self.terms.deployment, peer.pin, prekey)
            )
        self.peers[peer_name] = peer
        return peer, lifetime

    def offer(self, peer_name):
        peer, lifetime = self.lookup(peer_name)
        (number, keys), now = peer.prekey, self.time_ms // 1000
        span = protocol.Span(os.urandom(4), now, now + lifetime)
        shared, cts = zip(*each(encapsulate, peer.pin.kems, keys), strict=True)
        parties = [self.terms.name, self.fingerprint], [peer_name, peer.pinned]
        offer = [self.terms.deployment, *parties, span, cts, *([number] if number else [])]
        part = self.call("offer", self.sign("ska/v1 offer", *offer), [])
        peer.outgoing = links.Link(span, combine("ska/v1 peer link", offer, part, *shared))

    def fetch(self, peer_name, link_id):
        peer = self.peer(peer_name)
        if not peer.pin:
            self.lookup(peer_name)
        _, signed, part = self.call("fetch", peer_name, link_id, peer.pinned)
        span, key = links.collect_offer(
            self.terms, self.fingerprint, self.prekeys, peer_name, peer.pin, link_id, signed, part
        )
        peer.incoming.setdefault(link_id, links.Link(span, key, True))

    def issue(self, peer_name, size=32):
        """A key id and its key."""
        peer = self.peer(peer_name)
        need(not peer.verdict, peer.verdict)
        if not peer.outgoing and peer_name == "server":
            self.renew()
        elif not peer.outgoing:
            self.offer(peer_name)
        return peer.outgoing.issue(size)

    def collect(self, peer_name, key_id):
        peer, (link_id, _, _) = self.peer(peer_name), links.read_key_id(key_id)
        need(not peer.verdict, peer.verdict)
        if link_id not in peer.incoming:
            self.fetch(peer_name, link_id)
        return peer.incoming[link_id].collect(key_id)
