"""KMIP 2.1 as Cosmian takes it: batches of JSON nodes, over kept HTTPS connections."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ska.server.vault import KeyLost, VaultUnavailable, https
from ska.server.vault.kms_config import CosmianConfig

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

    def check(self) -> Result:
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
        except LookupError, TypeError, ValueError:
            raise garbled() from None


def garbled() -> VaultUnavailable:
    return VaultUnavailable(
        "the KMS's answer is not the KMIP expected; check that its URL names Cosmian KMS 5.28"
    )


class Client:
    """Thread-safe and blocking. Any failure of the KMS raises `VaultUnavailable`."""

    def __init__(self, settings: CosmianConfig) -> None:
        self._origin = settings.origin
        self._https = https.Client(settings)

    def batch(self, operations: Sequence[Node]) -> list[Result]:
        """Send one request. Operations fail one by one, so each result must be checked."""
        version = field("ProtocolVersionMajor", 2), field("ProtocolVersionMinor", 1)
        header = structure("ProtocolVersion", *version), field("BatchCount", len(operations))
        message = structure("RequestMessage", structure("RequestHeader", *header), *operations)
        answer = self._post("/kmip/2_1", message)
        try:
            items = [node for node in json.loads(answer)["value"] if node["tag"] == "BatchItem"]
            results = [Result(_children(item["value"])) for item in items]
        except LookupError, TypeError, ValueError, RecursionError:
            raise garbled() from None
        if any(result.reason for result in results):
            self._https.close()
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
        self._https.close()

    def _post(self, path: str, message: Node) -> bytes:
        status, answer = self._https.send("POST", path, message)
        if status == 200:
            return answer
        # The body is not quoted, as it may quote the request.
        problem = f"answered with HTTP status {status}; see its log"
        if status in (401, 403):
            problem = f"refuses us (HTTP status {status}); check the certificate or API token"
        raise VaultUnavailable(f"the KMS at {self._origin} {problem}")


def _children(nodes: Any) -> dict[str, Any]:
    return {node["tag"]: node["value"] for node in nodes}
