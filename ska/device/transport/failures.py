"""What a failed attempt means for the user, and whether it is worth another."""

import math
import ssl

import httpx

from ska.errors import AuthenticationFailed, ProtocolError, SkaError, Unavailable, root_cause
from ska.protocol.envelope import VERSION

_ROUNDS = 4


class Failed(Exception):
    def __init__(self, error: SkaError, rounds: float = 1) -> None:
        self.error = error
        self.rounds = rounds
        """How many rounds of attempts this kind of failure is worth."""


def of_silence(url: str) -> Failed:
    message = (
        f"the key server at {url} gave no answer in time; "
        "check the network and that `ska serve` is running, then try again"
    )
    return Failed(Unavailable(message), math.inf)


def of_forgery(url: str) -> Failed:
    message = f"the answer from {url} failed authentication; check the URL and the network path"
    return Failed(AuthenticationFailed(message))


def of_network(url: str, proxy: str, error: Exception) -> Failed:
    cause = root_cause(error)
    where = f"{url} through {proxy}" if proxy else url
    # A proxy that refuses a password may reset the connection before its answer can be read.
    advice = "check that proxy and its password, or list the server in NO_PROXY" if proxy else ""
    if isinstance(cause, ssl.SSLCertVerificationError):
        message = (
            f"{where} has the wrong certificate ({cause.verify_message}); check that the invite "
            "came from this server, that any proxy that ends TLS is named in its proxy_ca, and "
            "that ca_generations still lists this device's CA"
        )
        return Failed(Unavailable(message))
    if isinstance(error, httpx.ProxyError):
        return _of_proxy(url, proxy, str(error)[:3])
    detail = getattr(cause, "strerror", None) or str(error) or type(error).__name__
    if isinstance(error, httpx.ProtocolError):
        # Those words would quote whatever was sent.
        detail = "the connection closed, or the answer was not HTTP"
    if getattr(cause, "reason", None) in ("TLSV1_ALERT_PROTOCOL_VERSION", "WRONG_VERSION_NUMBER"):
        message = (
            f"{where} does not speak the key server's TLS; check the URL, and that any proxy "
            "that ends TLS is named in the server's proxy_ca"
        )
        return Failed(Unavailable(message), rounds=0)
    if getattr(cause, "reason", None) == "TLSV1_ALERT_UNKNOWN_CA":
        detail = "it does not know the CA of this device's certificate"
        advice = "ask its operator to list that CA in ca_generations again"
    advice = advice or "check that `ska serve` is running, then try again"
    rounds: float = _ROUNDS
    if isinstance(error, httpx.TimeoutException):
        rounds = math.inf
    elif isinstance(cause, ConnectionRefusedError):
        rounds = 1
    return Failed(
        Unavailable(f"cannot reach the key server at {where}: {detail}; {advice}"), rounds
    )


def of_status(url: str, proxy: str, status: int, body: bytes) -> Failed:
    """Nothing here is authenticated, so none of it is quoted, and none of it changes state."""
    if (status, body) == (403, b"refused\n"):
        message = (
            f"the key server at {url} does not recognise this device or invite: it is another "
            "server, it has lost its vault, or the request was changed on the way; if it lasts, "
            "ask for a new invite"
        )
        return Failed(AuthenticationFailed(message))
    if status == 503 and body in (b"vault\n", b"store\n"):
        message = (
            f"the key server at {url} cannot reach its {body.decode().strip()}; "
            "nothing is lost, so try again later"
        )
        return Failed(Unavailable(message), _ROUNDS)
    if status in (408, 429):
        message = f"the key server at {url} is busy; nothing is lost, so try again later"
        return Failed(Unavailable(message), math.inf)
    if status == 404:
        message = (
            f"{url} does not speak version {VERSION} of the protocol; "
            "check the URL's path, and update SKA on both ends"
        )
        return Failed(ProtocolError(message))
    if (status, body) in ((413, b"too large\n"), (500, b"failed\n")):
        message = f"the key server at {url} answered with HTTP status {status}; see its log"
        return Failed(Unavailable(message), _ROUNDS)
    return _of_proxy(url, proxy, str(status))


def _of_proxy(url: str, proxy: str, status: str) -> Failed:
    advice, rounds = "check the URL, and see that proxy's log", 1
    if status in ("401", "407") and proxy:
        advice = "give its user and password there, as in http://USER:PASSWORD@HOST:PORT"
    elif status == "413":
        advice = "have it allow larger requests"
    elif status == "504":
        advice = "check that it reaches `ska serve`, and waits 70 seconds for an answer"
        rounds = _ROUNDS
    elif status.startswith("5"):
        advice, rounds = "check that `ska serve` is running, and that the proxy reaches it", _ROUNDS
    message = f"{proxy or 'a proxy'} answered for {url} with HTTP status {status}; {advice}"
    return Failed(Unavailable(message), rounds)
