"""Cisco's Secure Key Integration Protocol. A system ID is a device's name."""

import os

from aiohttp.web import BaseRequest

from ska.agent.consumers.keys import DEFAULT_BITS, Keys
from ska.agent.consumers.requests import (
    Rejected,
    is_callers_fault,
    parameter,
    segments,
    whole_number,
)
from ska.common.documents import Json
from ska.errors import InputError, SkaError
from ska.protocol.tree import SessionKey

MAX_ENTROPY_BITS = 65_536


async def answer(request: BaseRequest, keys: Keys) -> Json:
    if request.method != "GET":
        raise Rejected(405, "SKIP takes GET only")
    if request.body_exists:
        raise InputError("SKIP takes no body; put the parameters in the query")
    match segments(request):
        case ("capabilities",):
            return {
                "entropy": True,
                "key": True,
                "algorithm": "SKA",
                "localSystemID": keys.name,
                "remoteSystemID": await keys.peers(),
            }
        case ("key",):
            bits = whole_number(parameter(request, "size"), "size", DEFAULT_BITS)
            return _key(*await keys.issue(_peer(request), 1, bits))
        case ("key", key_id):
            return _key(*await keys.collect(_peer(request), [key_id]))
        case ("entropy",):
            bits = whole_number(parameter(request, "minentropy"), "minentropy", DEFAULT_BITS)
            if not 1 <= bits <= MAX_ENTROPY_BITS:
                raise InputError(f"minentropy shall be from 1 to {MAX_ENTROPY_BITS}, in bits")
            random = os.urandom((bits + 7) // 8)
            return {"randomStr": random.hex(), "minentropy": 8 * len(random)}
    raise Rejected(404, "no such path; use /capabilities, /key, /key/ID or /entropy")


def failure(error: SkaError) -> tuple[int, Json]:
    if isinstance(error, Rejected):
        return error.status, {"message": str(error)}
    return 400 if is_callers_fault(error) else 500, {"message": str(error)}


def _peer(request: BaseRequest) -> str:
    if peer := parameter(request, "remoteSystemID"):
        return peer
    raise InputError("remoteSystemID is missing; give the name of the device at the other end")


def _key(key: SessionKey) -> Json:
    return {"keyId": key.id.replace("-", ""), "key": key.reveal().hex()}
