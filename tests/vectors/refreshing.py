"""The product's two ends of an output, taken through the round of a `refresh` vector."""

import os

from ska.agent.outputs import refresh
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import Secret
from ska.protocol.tree import SessionKey

DATAGRAMS = "greeting", "challenge", "announcement", "receipt"


class Skipped(Exception):
    """The step that did not happen."""


def _step(label, happened):
    if not happened:
        raise Skipped(label)
    return happened


class Ends:
    ROLES = "issuer", "collector"

    def __init__(self, vector):
        ends = [vector[role] for role in self.ROLES]
        self._key = SessionKey(vector["key_id"], bytes.fromhex(vector["session_key"]), "", 0)
        self._issuer, self._collector = (
            _begin(own, peer, vector["output"]) for own, peer in (ends, reversed(ends))
        )

    @property
    def psks(self):
        return [self._issuer.key, self._collector.key]

    def run(self, given):
        """Return what the ends send. Each hears the `given` datagram, or else what was sent."""
        issuer, collector, sent = self._issuer, self._collector, {}

        def deliver(name, action, receiver):
            sent[name] = action.datagram
            return receiver.receive(given.get(name, action.datagram), 0)

        challenge = deliver("greeting", issuer.tick(0), collector)
        _step("I3", isinstance(deliver("challenge", challenge, issuer), refresh.Issue))
        action = deliver("announcement", issuer.finish(self._key, 0), collector)
        _step("C2", isinstance(action, refresh.Collect))
        deliver("receipt", _step("C3", collector.finish(self._key, 0)), issuer)
        _step("I1", issuer.keyed_at is not None)
        return sent


def _begin(own, peer, output):
    def party(end):
        _, public = kem.find(kem.X25519).generate(lambda _: bytes.fromhex(end["private_key"]))
        return refresh.Party(end["name"], public)

    def random(size):
        return next(nonces) if size == refresh.NONCE_BYTES else os.urandom(size)

    nonces, private = map(bytes.fromhex, own["nonces"]), Secret(bytes.fromhex(own["private_key"]))
    timing = refresh.Timing(120, 180)
    return refresh.begin(party(own), private, party(peer), timing, random, 0, output)
