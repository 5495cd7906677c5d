"""Calls: requests from an enrolled device, each sealed under the next key of a hash chain.

Both sides hold a `Chain` whose key belongs to the next call. They step it once the call is
answered, and drop the old key.
"""

from typing import NamedTuple

from ska.errors import Malformed, Refused
from ska.protocol import labels, messages
from ska.protocol.encoding import join, number, read_number, read_text, split
from ska.protocol.messages import Header, Kind
from ska.protocol.secret import Random, Secret
from ska.protocol.symmetric import derive, seal, unseal

MAX_CATCH_UP = 100_000
OK = "ok"

LOOKUP = "lookup"
OFFER = "offer"
FETCH = "fetch"
RENEW = "renew"
WRAP_KEYS = "wrap keys"
REKEY = "rekey"
OPERATIONS = (LOOKUP, OFFER, FETCH, RENEW, WRAP_KEYS, REKEY)


class Chain(NamedTuple):
    counter: int
    key: Secret
    mac_key: Secret

    def step(self, steps: int = 1) -> "Chain":
        key = self.key
        for _ in range(steps):
            key = derive(key, labels.NEXT)
        return Chain(self.counter + steps, key, self.mac_key)

    @property
    def rekey_authority(self) -> Secret:
        return derive(self.key, labels.REKEY_SECRET)


class Call(NamedTuple):
    operation: str
    arguments: bytes

    def __repr__(self) -> str:
        return f"<Call: {self.operation}>"


class Reply(NamedTuple):
    status: str
    """`OK`, or the reason why not."""
    link_lifetime: int
    result: bytes

    def __repr__(self) -> str:
        return f"<Reply: {self.status}>"


def create_request(chain: Chain, device_id: bytes, call: Call, random: Random) -> bytes:
    header = Header(_kind_of(call.operation), device_id, chain.counter)
    plaintext = join(call.operation.encode(), call.arguments)
    sealed = seal(chain.key, labels.REQUEST, plaintext, header.encode(), random)
    return messages.create(chain.mac_key, header, sealed)


def catch_up(chain: Chain, counter: int) -> Chain:
    """Return the server's chain as of an authentic request that is not a repeat."""
    if counter < chain.counter:
        raise Refused("cloned" if counter == chain.counter - 1 else "stale")
    if counter - chain.counter > MAX_CATCH_UP:
        raise Refused("ahead")
    return chain.step(counter - chain.counter)


def open_request(chain: Chain, header: Header, body: bytes) -> bytes:
    return unseal(chain.key, labels.REQUEST, body, header.encode())


def read_call(header: Header, plaintext: bytes) -> Call:
    """Apart from `open_request`, because a malformed call is authentic and gets a reply."""
    operation, arguments = split(plaintext, 2)
    call = Call(read_text(operation), arguments)
    if call.operation not in OPERATIONS or header.kind is not _kind_of(call.operation):
        raise Malformed
    return call


def create_reply(chain: Chain, request: bytes, reply: Reply, random: Random) -> bytes:
    plaintext = join(reply.status.encode(), number(reply.link_lifetime), reply.result)
    sealed = seal(chain.key, labels.REPLY, plaintext, messages.request_digest(request), random)
    return messages.create_answer(chain.mac_key, request, Kind.REPLY, sealed)


def consume_reply(chain: Chain, request: bytes, answer: bytes) -> Reply:
    sealed = messages.consume_answer(chain.mac_key, request, answer)
    plaintext = unseal(chain.key, labels.REPLY, sealed, messages.request_digest(request))
    status, lifetime, result = split(plaintext, 3)
    return Reply(read_text(status), read_number(lifetime), result)


def _kind_of(operation: str) -> Kind:
    # A rekey shows in the header, so that the server can queue costly work apart.
    return Kind.REKEY if operation == REKEY else Kind.CALL
