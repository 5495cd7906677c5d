"""The route: where a device finds the server, and whom it trusts on the way."""

from typing import Annotated, NamedTuple

from ska.errors import Malformed
from ska.protocol import labels
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import digest
from ska.protocol.encoding import texts

MAX_URLS = 64
SYSTEM_CAS = b"system"


def _check_urls(urls: tuple[str, ...]) -> tuple[str, ...]:
    if not 0 < len(urls) <= MAX_URLS:
        raise Malformed
    return urls


class Route(NamedTuple):
    urls: Annotated[tuple[str, ...], _check_urls]
    ca: bytes
    """The certificates of the server's own CAs, in PEM."""
    proxy_ca: bytes = b""
    """Empty, unless someone else may end TLS: then `SYSTEM_CAS`, or certificates in PEM."""
    credential: Secret = Secret(b"")
    """The client's key and certificate in PEM, or empty for those of the invite."""

    @property
    def digest(self) -> bytes:
        """The same for every device that has this route."""
        return digest(labels.ROUTE, texts(self.urls), self.ca, self.proxy_ca)
