"""JSON requests to a KMS, over kept connections."""

import json
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import httpx

from ska.errors import root_cause
from ska.server.vault import VaultUnavailable, outage
from ska.server.vault.kms_config import HttpsConfig

_MAX_RESPONSE_BYTES = 1024 * 1024


class _Session:
    """Kept connections, with the certificates as they were when it began."""

    def __init__(self, settings: HttpsConfig) -> None:
        limits = httpx.Limits(max_connections=None, keepalive_expiry=None)
        self.http = httpx.HTTPTransport(verify=settings.tls(), limits=limits)
        self.users = 0


class Client:
    """Thread-safe and blocking. Without an answer, it raises `VaultUnavailable`."""

    def __init__(self, settings: HttpsConfig) -> None:
        self._settings = settings
        self._origin = settings.origin
        self._timeout = {"timeout": httpx.Timeout(settings.timeout).as_dict()}
        self._lock = threading.Lock()
        self._session: _Session | None = None

    def send(self, method: str, path: str, message: object) -> tuple[int, bytes]:
        """Return the answer's status and body."""
        try:
            with outage(), self._using_session() as session:
                status, answer = self._exchange(session, method, path, message)
        except httpx.TransportError as error:
            self.close()
            problem = self._explain(root_cause(error))
            raise VaultUnavailable(f"the KMS at {self._origin} {problem}") from None
        if status >= 300:
            self.close()
        return status, answer

    def close(self) -> None:
        """Also after a failure: our certificates may be at fault, so they are read anew."""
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

    def _exchange(
        self, session: _Session, method: str, path: str, message: object
    ) -> tuple[int, bytes]:
        request = httpx.Request(
            method,
            self._origin + path,
            content=json.dumps(message, separators=(",", ":")).encode(),
            headers={"Content-Type": "application/json"} | self._settings.headers(),
            extensions=self._timeout,
        )
        answer = b""
        with closing(session.http.handle_request(request)) as response:
            for chunk in response.iter_raw():
                answer += chunk
                if len(answer) > _MAX_RESPONSE_BYTES:
                    raise VaultUnavailable(
                        f"the answer of {self._origin} is too long for a KMS's; check its URL"
                    )
        return response.status_code, answer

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
                "check `url`, and that it speaks TLS 1.3 and accepts our certificate"
            )
        cause = getattr(error, "strerror", None) or type(error).__name__
        return f"is out of reach ({cause}); check that it is running"
