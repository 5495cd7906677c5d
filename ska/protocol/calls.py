"""Calls: requests from an enrolled device, each sealed under the next key of a hash chain.

Both sides hold a `Chain` whose key belongs to the next call. They step it once the call is
answered, and drop the old key.
"""

from typing import NamedTuple

from ska.errors import Malformed, Refused
from ska.protocol import labels, messages, operations
from ska.protocol.chain import Chain
from ska.protocol.crypto.secret import Random
from ska.protocol.crypto.symmetric import seal, unseal
from ska.protocol.encoding import join, number, read_number, read_text, split
from ska.protocol.messages import Header, Kind
from ska.protocol.operations import Call, Rekey
from ska.protocol.reasons import Reason

MAX_CATCH_UP = 100_000
OK = "ok"


class Reply(NamedTuple):
    reason: Reason | None
    """Why the call failed, or None if it did not."""
    link_lifetime: int
    result: bytes

    @property
    def status(self) -> str:
        return self.reason or OK

    def __repr__(self) -> str:
        return f"<Reply: {self.status}>"


def create_request(chain: Chain, device_id: bytes, call: Call, random: Random) -> bytes:
    header = Header(_kind_of(call), device_id, chain.counter)
    sealed = seal(chain.key, labels.REQUEST, operations.encode(call), header.encode(), random)
    return messages.create(chain.mac_key, header, sealed)


def catch_up(chain: Chain, counter: int) -> Chain:
    """Return the server's chain as of an authentic request that is not a repeat."""
    if counter < chain.counter:
        raise Refused(Reason.CLONED if counter == chain.counter - 1 else Reason.STALE)
    if counter - chain.counter > MAX_CATCH_UP:
        raise Refused(Reason.AHEAD)
    return chain.step(counter - chain.counter)


def open_request(chain: Chain, header: Header, body: bytes) -> bytes:
    return unseal(chain.key, labels.REQUEST, body, header.encode())


def read_call(header: Header, plaintext: bytes) -> Call:
    """Apart from `open_request`, because a malformed call is authentic and gets a reply."""
    call = operations.decode(plaintext)
    if header.kind is not _kind_of(call):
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
    reason = None if read_text(status) == OK else Reason(read_text(status))
    return Reply(reason, read_number(lifetime), result)


def _kind_of(call: Call) -> Kind:
    # A rekey shows in the header, so that the server can queue costly work apart.
    return Kind.REKEY if isinstance(call, Rekey) else Kind.CALL
