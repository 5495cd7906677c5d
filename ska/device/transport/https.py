"""Carrying a message to the key server over mutual TLS 1.3. A retry resends the same bytes."""

import random
import ssl
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

import httpx

from ska.device.refusals import NeverSent
from ska.errors import (
    AuthenticationFailed,
    ProtocolError,
    SkaError,
    StorageError,
    Unavailable,
    root_cause,
)
from ska.protocol.envelope import PATH, VERSION, WATCH_SECONDS

MAX_ANSWER_BYTES = 32 * 1024 * 1024
# Past these, a new connection is likely to be quicker than TCP's own back-off.
_CONNECT_SECONDS = 8
_ANSWER_SECONDS = 20
_LEAST_SECONDS = 0.5
# This part of a brief wait goes on trying, so that the true cause of a failure is known in time.
_TRYING = 0.9
_ROUNDS = 4


class _Failed(Exception):
    def __init__(self, error: SkaError, rounds: float) -> None:
        self.error = error
        self.rounds = rounds
        """How many rounds of attempts this kind of failure is worth."""


def tls_context(ca: str, credential: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # Offered a choice, the server may ask for another key share, which costs a round trip.
    context.set_ecdh_curve("prime256v1")
    try:
        context.load_verify_locations(cadata=ca)
        context.load_cert_chain(credential)
    except (OSError, ValueError, TypeError):
        raise StorageError(
            f"cannot load the certificate {credential}; restore the file, or enrol a new home"
        ) from None
    return context


class Https:
    def __init__(
        self, urls: Sequence[str], ca: str, credential: str, *, watching: bool = False
    ) -> None:
        self._answer_seconds = WATCH_SECONDS + 10 if watching else _ANSWER_SECONDS
        self._watching = watching
        self._http = httpx.HTTPTransport(verify=tls_context(ca, credential))
        self._urls = list(urls)
        self._sent = False

    def close(self) -> None:
        self._http.close()

    def exchange(self, request: bytes, patience: float) -> bytes:
        """Return the answer of the first server that gives one within `patience` seconds."""
        if patience > _CONNECT_SECONDS:
            return self._try_all(request, time.monotonic() + patience)
        # A timeout covers one step of a request, and none covers looking up a name.
        patience, outcome = max(patience, _LEAST_SECONDS), Future[bytes]()
        deadline = time.monotonic() + _TRYING * patience

        def work() -> None:
            try:
                outcome.set_result(self._try_all(request, deadline))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        try:
            return outcome.result(patience)
        except TimeoutError:
            raise Unavailable(
                f"the key server at {self._urls[0]} gave no answer in time; "
                "check the network and that `ska serve` is running, then try again"
            ) from None

    def _try_all(self, request: bytes, deadline: float) -> bytes:
        self._sent = False
        rounds = 0
        while True:
            failures: list[_Failed] = []
            urls = self._urls
            for at, url in enumerate(urls):
                if failures and time.monotonic() >= deadline:
                    break
                try:
                    return self._post(
                        url, request, deadline, 1 if self._watching else len(urls) - at
                    )
                except _Failed as failure:
                    failures.append(failure)
                    # The one that answers stays in front for the next call.
                    self._urls = urls[at + 1 :] + urls[: at + 1]
            rounds += 1
            best = max(failures, key=lambda failure: failure.rounds)
            pause = min(0.05 * 3 ** min(rounds - 1, 3), 1) * random.uniform(0.5, 1)  # noqa: S311
            if rounds >= best.rounds or time.monotonic() + pause >= deadline:
                raise best.error if self._sent else NeverSent(str(best.error))
            time.sleep(pause)

    def _post(self, url: str, request: bytes, deadline: float, untried: int) -> bytes:
        # A share of the time, or a server that hangs would hide the others from each new process.
        left = max((deadline - time.monotonic()) / untried, _TRYING * _LEAST_SECONDS)
        timeout = httpx.Timeout(
            min(left, self._answer_seconds), connect=min(left, _CONNECT_SECONDS)
        )
        try:
            post = httpx.Request(
                "POST", url + PATH, content=request, extensions={"timeout": timeout.as_dict()}
            )
            status, body = self._send(post, deadline)
        except (httpx.InvalidURL, UnicodeError):
            message = f"{url[:80]!r} is not a URL; have the key server's corrected, and enrol anew"
            raise _Failed(Unavailable(message), rounds=1) from None
        except httpx.TransportError as error:
            self._sent |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise _network_failure(url, error) from None
        self._sent = True
        if status != 200:
            raise _status_failure(url, status, body)
        return body

    def _send(self, post: httpx.Request, deadline: float) -> tuple[int, bytes]:
        response = self._http.handle_request(post)
        body = bytearray()
        try:
            for chunk in response.iter_raw():
                body += chunk
                if len(body) > MAX_ANSWER_BYTES or time.monotonic() > deadline + _ANSWER_SECONDS:
                    raise httpx.ReadError("the answer does not end")
        finally:
            response.close()
        return response.status_code, bytes(body)


def _network_failure(url: str, error: httpx.TransportError) -> _Failed:
    cause = root_cause(error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        message = (
            f"{url} has the wrong certificate ({cause.verify_message}); "
            "check that the invite came from this server, and that no proxy stands in for it"
        )
        return _Failed(Unavailable(message), rounds=1)
    detail = getattr(cause, "strerror", None) or str(error) or type(error).__name__
    message = (
        f"cannot reach the key server at {url}: {detail}; "
        "check that `ska serve` is running, then try again"
    )
    rounds: float = _ROUNDS
    if isinstance(error, httpx.TimeoutException):
        rounds = float("inf")
    elif isinstance(cause, ConnectionRefusedError):
        rounds = 1
    return _Failed(Unavailable(message), rounds)


def _status_failure(url: str, status: int, body: bytes) -> _Failed:
    """Nothing here is authenticated, so none of it is quoted, and none of it changes state."""
    if status == 403:
        message = (
            f"the key server at {url} does not recognise this device or invite: it is another "
            "server, it has lost its vault, or the request was changed on the way; if it lasts, "
            "ask for a new invite"
        )
        return _Failed(AuthenticationFailed(message), rounds=1)
    if status == 503 and body in (b"vault\n", b"store\n"):
        message = (
            f"the key server at {url} cannot reach its {body.decode().strip()}; "
            "nothing is lost, so try again later"
        )
        return _Failed(Unavailable(message), _ROUNDS)
    if status in (408, 429, 503):
        message = f"the key server at {url} is busy; nothing is lost, so try again later"
        return _Failed(Unavailable(message), float("inf"))
    if status == 404:
        message = f"{url} does not speak version {VERSION} of the protocol; update SKA on both ends"
        return _Failed(ProtocolError(message), rounds=1)
    message = f"the key server at {url} answered with HTTP status {status}; see its log"
    return _Failed(Unavailable(message), _ROUNDS)
