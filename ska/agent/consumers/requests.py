"""What ETSI 014 and SKIP share in reading a request."""

import re
from urllib.parse import unquote

from aiohttp.web import BaseRequest

from ska.agent.links import PEER_REFUSALS
from ska.errors import InputError, KeyUnavailable, Refused, SkaError

_NUMBER = re.compile(r"-?[0-9]{1,18}")


class Rejected(SkaError):
    """An error whose HTTP status is already known."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def is_callers_fault(error: SkaError) -> bool:
    if isinstance(error, Refused):
        return error.reason in PEER_REFUSALS
    return isinstance(error, InputError | KeyUnavailable)


def segments(request: BaseRequest) -> tuple[str, ...]:
    """A base URL that ends in a slash gives an empty one, which means nothing."""
    path = (
        request.raw_path.partition("?")[0]
        if request.raw_path[:1] == "/"
        else request.rel_url.raw_path
    )
    return tuple(map(unquote, filter(None, path.split("/"))))


def parameter(request: BaseRequest, name: str) -> str | None:
    values = request.query.getall(name, ())
    if len(values) > 1:
        raise InputError(f"{name} is given more than once; give it once")
    return values[0] if values else None


def whole_number(value: object, name: str, default: int) -> int:
    """Read a query parameter or a JSON member."""
    if value is None:
        return default
    if not (type(value) in (int, str) and _NUMBER.fullmatch(str(value))):
        raise InputError(f"{name} shall be a whole number")
    return int(str(value))
