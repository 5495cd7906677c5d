"""The wrapper that is the Transit engine of Vault or OpenBao.

Each data key has a Transit key of its own, so deleting that erases every copy of what it sealed.
"""

import json
import time
from base64 import b64decode
from contextlib import suppress
from typing import Any

from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.server.vault import KeyLost, VaultUnavailable, https, outage
from ska.server.vault.kms_config import TransitConfig
from ska.server.vault.sealed import SealedVault

_MISFITS = ValueError, LookupError, TypeError, AttributeError, RecursionError
# Transit answers 400 to any request that it cannot carry out, and only these words say why.
_ABSENT = "encryption key not found", "no existing key named", "could not delete key; not found"
_WRONG = "message authentication failed", "invalid ciphertext", "disallowed by policy (too old)"
_REMEDIES = {
    403: "check that the token has not expired, and that its policy allows this on that `mount`",
    404: "check `mount` and `namespace`, and that Transit is enabled there",
    503: "unseal it, or wait for it to have an active node",
}
_RETRY_SECONDS = 60
_RENEWAL_SECONDS = 3600


class Transit:
    kind = "transit"

    def __init__(self, settings: TransitConfig) -> None:
        self._settings = settings
        self._client = https.Client(settings)

    def __str__(self) -> str:
        return f"the Transit engine at {self._settings.origin}"

    def create(self, name: str) -> tuple[Secret, bytes]:
        self._call("POST", f"keys/{name}", type="aes256-gcm96")
        answer = self._call("POST", f"datakey/plaintext/{name}", bits=8 * KEY_BYTES)
        return self._data_key(answer), self._field(answer, "ciphertext")

    def unwrap(self, name: str, wrapped: bytes) -> Secret:
        ciphertext = wrapped.decode(errors="replace")
        return self._data_key(self._call("POST", f"decrypt/{name}", ciphertext=ciphertext))

    def destroy(self, name: str) -> None:
        with suppress(KeyLost):
            self._call("POST", f"keys/{name}/config", deletion_allowed=True)
            self._call("DELETE", f"keys/{name}")

    def close(self) -> None:
        self._client.close()

    def renew_token(self) -> float:
        """Return the seconds that it now has left, or 0 if it is of a kind that is not renewed."""
        try:
            if not json.loads(self._send("GET", "auth/token/lookup-self"))["data"].get("renewable"):
                return 0
            renewed = json.loads(self._send("POST", "auth/token/renew-self"))
            return float(renewed["auth"]["lease_duration"])
        except _MISFITS:
            raise self._garbled() from None

    def _call(self, method: str, path: str, **body: Any) -> bytes:
        return self._send(method, f"{self._settings.mount.strip('/')}/{path}", **body)

    def _send(self, method: str, path: str, **body: Any) -> bytes:
        status, answer = self._client.send(method, f"/v1/{path}", body)
        if status in (200, 204):
            return answer
        cause = "no cause given"
        # No request holds a secret but in its token, which the answers do not quote.
        with suppress(*_MISFITS):
            cause = " ".join(" ".join(json.loads(answer)["errors"]).split())[:200] or cause
        if status == 400 and any(words in cause for words in _ABSENT + _WRONG):
            raise KeyLost(
                f"{self} lacks a key that the store needs ({path}: {cause}); check `url`, `mount` "
                "and `namespace`, or restore it from its snapshot"
            )
        raise VaultUnavailable(
            f"{self} answered {path} with HTTP status {status} ({cause}); "
            + _REMEDIES.get(status, "check `url`, and see its log")
        )

    def _field(self, answer: bytes, name: str) -> bytes:
        try:
            return str.encode(json.loads(answer)["data"][name])
        except _MISFITS:
            raise self._garbled() from None

    def _data_key(self, answer: bytes) -> Secret:
        with suppress(ValueError):
            if len(key := b64decode(self._field(answer, "plaintext"))) == KEY_BYTES:
                return Secret(key)
        raise self._garbled()

    def _garbled(self) -> VaultUnavailable:
        return VaultUnavailable(f"the answer of {self} is not Transit's; check `url` and `mount`")


class TransitVault(SealedVault):
    def __init__(self, settings: TransitConfig) -> None:
        self._settings, self._transit = settings, Transit(settings)
        super().__init__(self._transit)
        self._token: Secret | None = None
        self._due = 0.0

    def stay_signed_in(self) -> None:
        with outage():
            token, now = self._settings.token(), time.monotonic()
        if now >= self._due or token != self._token:
            self._token, self._due = token, now + _RETRY_SECONDS
            left = self._transit.renew_token()
            self._due = now + min(left / 3 or _RENEWAL_SECONDS, _RENEWAL_SECONDS)
