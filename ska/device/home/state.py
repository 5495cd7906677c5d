"""What `device.json` holds."""

from typing import NamedTuple

from ska.common.documents import Json
from ska.device.home.folder import DEVICE, Files, Home
from ska.device.home.values import to_bytes, to_number, to_secret, to_text
from ska.errors import Malformed, StorageError
from ska.protocol.calls import Chain
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.protocol.crypto.symmetric import DIGEST_BYTES
from ska.protocol.identity import PrivateIdentity
from ska.protocol.links import MAX_LIFETIME
from ska.protocol.names import read_name
from ska.protocol.operations import NAMES, Rekey
from ska.protocol.scheme import Terms

ENROL = "enrol"
_END_OF_TIME = 253_402_300_800  # The year 10000, which no date can show.


class Pending(NamedTuple):
    """A request that was saved before it was sent, and what its reply will need."""

    operation: str
    request: bytes
    peer: str = ""
    context: bytes = b""
    secrets: tuple[Secret, ...] = ()


class State(NamedTuple):
    terms: Terms
    urls: tuple[str, ...]
    ca: str
    credential_check: str
    identity: PrivateIdentity
    chain: Chain | None
    """None until the enrolment is settled."""
    keyed_at: float
    link_lifetime: int
    pending: Pending | None

    def change(self) -> dict[str, Json]:
        chain, pending = self.chain, self.pending
        data = {
            "name": self.terms.name,
            "terms": to_text(self.terms.encode()),
            "urls": self.urls,
            "ca": self.ca,
            "credential_check": self.credential_check,
            "fingerprint": to_text(self.identity.fingerprint),
            "kem_keys": list(map(to_text, self.identity.kem_keys)),
            "signature_keys": list(map(to_text, self.identity.signature_keys)),
            "chain": chain and [chain.counter, to_text(chain.key), to_text(chain.mac_key)],
            "keyed_at": self.keyed_at,
            "link_lifetime": self.link_lifetime,
            "pending": pending and _pending_to_json(pending),
        }
        return {DEVICE: data}

    @classmethod
    def from_json(cls, data: Json) -> "State":
        chain, pending = data["chain"], data["pending"]
        state = cls(
            Terms.decode(to_bytes(data["terms"])),
            tuple(map(str, data["urls"])),
            str(data["ca"]),
            str(data["credential_check"]),
            PrivateIdentity(
                to_bytes(data["fingerprint"]),
                tuple(map(to_secret, data["kem_keys"])),
                tuple(map(to_secret, data["signature_keys"])),
            ),
            None if chain is None else _chain_from_json(*chain),
            float(data["keyed_at"]),
            to_number(data["link_lifetime"], MAX_LIFETIME + 1),
            None if pending is None else _pending_from_json(pending),
        )
        if not state._is_whole():
            raise Malformed
        return state

    def _is_whole(self) -> bool:
        scheme, keys, pending = self.terms.scheme, self.identity, self.pending
        exchange = pending if pending and pending.operation in (ENROL, NAMES[Rekey]) else None
        return (
            bool(self.urls)
            and 0 <= self.keyed_at < _END_OF_TIME
            and len(keys.kem_keys) == len(scheme.kems)
            and list(map(len, keys.signature_keys)) == [KEY_BYTES] * len(scheme.signatures)
            and (not exchange or len(exchange.secrets) == 1 + len(scheme.kems))
            and (not exchange or len(exchange.context) == DIGEST_BYTES)
        )


def _chain_from_json(counter: int, key: str, mac_key: str) -> Chain:
    return Chain(to_number(counter), to_secret(key), to_secret(mac_key))


def _pending_to_json(pending: Pending) -> Json:
    return {
        "operation": pending.operation,
        "request": to_text(pending.request),
        "peer": pending.peer,
        "context": to_text(pending.context),
        "secrets": list(map(to_text, pending.secrets)),
    }


def _pending_from_json(data: Json) -> Pending:
    return Pending(
        str(data["operation"]),
        to_bytes(data["request"]),
        read_name(str(data["peer"]).encode()),
        to_bytes(data["context"]),
        tuple(map(to_secret, data["secrets"])),
    )


def find(files: Files) -> State | None:
    return files.load(DEVICE, State.from_json)


def load(home: Home) -> tuple[State, Chain]:
    with home.files() as files:
        state = find(files)
    if state is None or state.chain is None:
        raise StorageError(f"the device in {home.path} is gone; enrol again with a new invite")
    return state, state.chain
