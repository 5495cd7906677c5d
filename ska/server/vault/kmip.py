"""KMIP 2.1 as Cosmian takes it: batches of JSON nodes, over kept HTTPS connections."""

import json
import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import httpx

from ska.errors import ConfigError, root_cause
from ska.server.vault import KeyLost, VaultUnavailable
from ska.server.vault.kms_config import KmsConfig

MAX_RESPONSE_BYTES = 1024 * 1024

Node = dict[str, Any]

_TYPES = {bool: "Boolean", int: "Integer", str: "TextString"}


def field(tag: str, value: bool | int | str | bytes) -> Node:
    if isinstance(value, bytes):
        return typed(tag, "ByteString", value.hex())
    return typed(tag, _TYPES[type(value)], value)


def enum(tag: str, name: str) -> Node:
    return typed(tag, "Enumeration", name)


def typed(tag: str, kind: str, value: object) -> Node:
    return {"tag": tag, "type": kind, "value": value}


def structure(tag: str, *children: Node) -> Node:
    return typed(tag, "Structure", children)


def operation(name: str, *payload: Node) -> Node:
    return structure("BatchItem", enum("Operation", name), structure("RequestPayload", *payload))


class Result(NamedTuple):
    """The answer to one operation of a batch. It may hold secrets."""

    item: dict[str, Any]

    def __repr__(self) -> str:
        return "<KMIP result>"

    @property
    def reason(self) -> str | None:
        """Why the operation failed, or None if it did not."""
        if self.item.get("ResultStatus") == "Success":
            return None
        return str(self.item.get("ResultReason", "no reason given"))

    @property
    def message(self) -> str:
        return " ".join(str(self.item.get("ResultMessage", "")).split())[:200]

    def check(self) -> "Result":
        if self.reason:
            raise (KeyLost if self.reason == "Item_Not_Found" else VaultUnavailable)(
                f"the KMS failed {self.item.get('Operation', 'an operation')} ({self.reason}: "
                f"{self.message}); see its log, and check that our user may use SKA's keys"
            )
        return self

    def bytes(self, *path: str) -> bytes:
        value = self.check().item.get("ResponsePayload")
        try:
            for tag in path:
                value = _children(value)[tag]
            return bytes.fromhex(value)  # type: ignore[arg-type]
        except (LookupError, TypeError, ValueError):
            raise garbled() from None


def garbled() -> VaultUnavailable:
    return VaultUnavailable(
        "the KMS's answer is not the KMIP expected; check that its URL names Cosmian KMS 5.28"
    )


class _Session:
    """Kept connections, with the credentials as they were when it began."""

    def __init__(self, settings: KmsConfig) -> None:
        self._url = f"https://{settings.address}"
        self._timeout = {"timeout": httpx.Timeout(settings.timeout).as_dict()}
        self._headers = {b"Content-Type": b"application/json"}
        if token := settings.token():
            self._headers[b"Authorization"] = b"Bearer " + token.reveal()
        limits = httpx.Limits(max_connections=None, keepalive_expiry=None)
        self.http = httpx.HTTPTransport(verify=settings.tls(), limits=limits)
        self.users = 0

    def post(self, path: str, body: bytes) -> tuple[int, bytes]:
        request = httpx.Request(
            "POST", self._url + path, content=body, headers=self._headers, extensions=self._timeout
        )
        answer = b""
        with closing(self.http.handle_request(request)) as response:
            for chunk in response.iter_raw():
                answer += chunk
                if len(answer) > MAX_RESPONSE_BYTES:
                    raise garbled()
        return response.status_code, answer


class Client:
    """Thread-safe and blocking. Any failure of the KMS raises `VaultUnavailable`."""

    def __init__(self, settings: KmsConfig) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._session: _Session | None = None

    def batch(self, operations: Sequence[Node]) -> list[Result]:
        """Send one request. Operations fail one by one, so each result must be checked."""
        version = field("ProtocolVersionMajor", 2), field("ProtocolVersionMinor", 1)
        header = structure("ProtocolVersion", *version), field("BatchCount", len(operations))
        message = structure("RequestMessage", structure("RequestHeader", *header), *operations)
        answer = self._post("/kmip/2_1", message)
        try:
            items = [node for node in json.loads(answer)["value"] if node["tag"] == "BatchItem"]
            results = [Result(_children(item["value"])) for item in items]
        except (LookupError, TypeError, ValueError, RecursionError):
            raise garbled() from None
        if any(result.reason for result in results):
            self._forget_session()
        if len(results) != len(operations):
            for result in results:
                result.check()
            raise garbled()
        return results

    def grant(self, key: str, user: str, operations: Sequence[str]) -> None:
        """Let another user do just these things with a key of ours."""
        access = {"unique_identifier": key, "user_id": user, "operation_types": operations}
        self._post("/access/grant", access)

    def close(self) -> None:
        self._forget_session()

    def _forget_session(self) -> None:
        """After a failure: it may be our credentials that are wrong, so they are read anew."""
        with self._lock:
            session, self._session = self._session, None
            if session and not session.users:
                session.http.close()

    @contextmanager
    def _using_session(self) -> Iterator[_Session]:
        with self._lock:
            session = self._session = self._session or _Session(self._settings)
            session.users += 1
        try:
            yield session
        finally:
            with self._lock:
                session.users -= 1
                if not session.users and session is not self._session:
                    session.http.close()

    def _post(self, path: str, message: Node) -> bytes:
        body = json.dumps(message, separators=(",", ":")).encode()
        try:
            with self._using_session() as session:
                status, answer = session.post(path, body)
        except ConfigError as error:
            raise VaultUnavailable(str(error)) from None
        except httpx.TransportError as error:
            problem = self._explain(root_cause(error))
        else:
            if status == 200:
                return answer
            # The body is not quoted, as it may quote the request.
            problem = f"answered with HTTP status {status}; see its log"
            if status in (401, 403):
                problem = f"refuses us (HTTP status {status}); check the certificate or API token"
        self._forget_session()
        raise VaultUnavailable(f"the KMS at https://{self._settings.address} {problem}")

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, TimeoutError):
            seconds = self._settings.timeout
            return (
                f"did not answer in {seconds:g} s; check its load, or raise `timeout` in its file"
            )
        if isinstance(error, ssl.SSLCertVerificationError):
            return f"has an untrusted certificate ({error.verify_message}); check `ca` and `url`"
        if isinstance(error, ssl.SSLError | ConnectionResetError | BrokenPipeError):
            return (
                f"broke off the connection ({getattr(error, 'reason', None) or 'reset'}); "
                "check that it speaks TLS 1.3 and accepts our certificate"
            )
        cause = getattr(error, "strerror", None) or type(error).__name__
        return f"is out of reach ({cause}); check that it is running"


def _children(nodes: Any) -> dict[str, Any]:
    return {node["tag"]: node["value"] for node in nodes}
