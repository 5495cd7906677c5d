"""ETSI GS QKD 014 V1.1.1. A device is both a KME and, through its consumers, one SAE."""

import asyncio
import json
from binascii import b2a_base64
from contextlib import nullcontext, suppress

from aiohttp import web

from ska.agent.consumers import keys as limits
from ska.agent.consumers.keys import Keys, read_peer
from ska.agent.consumers.requests import (
    Rejected,
    is_callers_fault,
    parameter,
    segments,
    whole_number,
)
from ska.common.documents import Json
from ska.errors import InputError, KeyUnavailable, Refused, SkaError
from ska.protocol.reasons import Reason
from ska.protocol.tree import LEAVES, SessionKey

MAX_BODY_BYTES = 1024 * 1024
_DISCARD_SECONDS = 2
_BODY_SECONDS = 20


async def answer(request: web.BaseRequest, keys: Keys) -> Json:
    match request.method, segments(request):
        case "GET", ("api", "v1", "keys", peer, "status"):
            return _status(keys.name, read_peer(peer), await keys.available(peer))
        case "GET" | "POST", ("api", "v1", "keys", peer, "enc_keys"):
            return _container(await keys.issue(peer, *_key_request(request, await _body(request))))
        case "GET" | "POST", ("api", "v1", "keys", peer, "dec_keys"):
            return _container(await keys.collect(peer, _key_ids(request, await _body(request))))
    raise InputError(
        "no such request; use GET /api/v1/keys/SAE_ID/status, or GET or POST on enc_keys or "
        "dec_keys there"
    )


def failure(error: SkaError) -> tuple[int, Json]:
    """The standard has 400, 401 and 503 only. Clients need a message with each."""
    if isinstance(error, KeyUnavailable):
        message = "one or more keys specified are not found on KME"
        return 400, {"message": message, "details": [{"reason": str(error)}]}
    if isinstance(error, Rejected):
        status = 503 if error.status >= 500 else error.status
    elif isinstance(error, Refused) and error.reason in (Reason.REVOKED, Reason.SUSPENDED):
        status = 401
    else:
        status = 400 if is_callers_fault(error) else 503
    return status, {"message": str(error)}


async def _body(request: web.BaseRequest) -> Json:
    if not request.body_exists:
        return {}
    try:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async with nullcontext() if request.content.is_eof() else asyncio.timeout(_BODY_SECONDS):
            body = json.loads((await request.read()).strip() or b"{}")
    except web.HTTPRequestEntityTooLarge:
        # Closing on unread bytes resets the connection, and the client would lose the answer.
        with suppress(TimeoutError, web.RequestPayloadError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while await request.content.readany():
                    pass
        raise InputError(f"the body is over {MAX_BODY_BYTES >> 20} MiB; send less") from None
    except TimeoutError, web.RequestPayloadError:
        raise InputError("the body did not arrive whole; send it again") from None
    except ValueError, RecursionError:
        body = None
    if not isinstance(body, dict):
        raise InputError("the body shall be a JSON object")
    return body


def _key_request(request: web.BaseRequest, body: Json) -> tuple[int, int]:
    if body.get("extension_mandatory"):
        raise InputError("not all extension_mandatory parameters are supported")
    # The second is how the etsi014-client crate spells it.
    if body.get("additional_slave_SAE_IDs") or body.get("additional_target_sae_ids"):
        raise InputError("additional_slave_SAE_IDs is not supported: max_SAE_ID_count is 0")
    return _number(request, body, "number", 1), _number(request, body, "size", limits.DEFAULT_BITS)


def _number(request: web.BaseRequest, body: Json, name: str, default: int) -> int:
    given = (each for each in (body.get(name), parameter(request, name)) if each is not None)
    values = {whole_number(each, name, default) for each in given}
    if len(values) > 1:
        raise InputError(f"the query and the body differ in {name}; give it once")
    return values.pop() if values else default


def _key_ids(request: web.BaseRequest, body: Json) -> list[str]:
    named = parameter(request, "key_ID")
    entries = body.get("key_IDs", [{"key_ID": named}])
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get("key_ID"), str) for entry in entries
    ):
        raise InputError('name the keys with ?key_ID=ID, or POST {"key_IDs": [{"key_ID": "ID"}]}')
    ids = [entry["key_ID"] for entry in entries]
    if named not in (None, *ids):
        raise InputError("the query and the body name different keys; name them in one place")
    return ids


def _container(keys: list[SessionKey]) -> Json:
    return {
        "keys": [
            {"key_ID": key.id, "key": b2a_base64(key.reveal(), newline=False).decode()}
            for key in keys
        ]
    }


def _status(own: str, peer: str, available: int) -> Json:
    return {
        "source_KME_ID": own,
        "target_KME_ID": peer,
        "master_SAE_ID": own,
        "slave_SAE_ID": peer,
        "key_size": limits.DEFAULT_BITS,
        "stored_key_count": available,
        "max_key_count": LEAVES,
        "max_key_per_request": limits.MAX_PER_REQUEST,
        "max_key_size": limits.MAX_BITS,
        "min_key_size": limits.MIN_BITS,
        "max_SAE_ID_count": 0,
    }
