"""What each end of a connection keeps between runs: its contexts, and its SKA device."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from OpenSSL import SSL

from bench.tls import contexts
from bench.tls.contenders import Contender
from bench.tls.exchange import FallbackError
from ska import Device

# What can go wrong in one run, without the benchmark itself being at fault.
RUN_ERRORS = (OSError, SSL.Error, FallbackError)


@dataclass(frozen=True)
class Keying:
    """Where an end gets its session keys: an enrolled device's home, and the other's name."""

    home: Path
    peer: str


class End:
    def __init__(self, *, server: bool, keying: Keying | None) -> None:
        self._server, self._keying = server, keying
        self._contexts: dict[Contender, SSL.Context] = {}
        self._key_error: BaseException | None = None
        self.key_ms = 0.0
        """How long SKA took over the latest key."""

    def context(self, contender: Contender, folder: Path) -> SSL.Context:
        if contender not in self._contexts:
            if not contender.uses_psk:
                context = contexts.certificate_context(contender, folder, server=self._server)
            elif self._server:
                context = contexts.psk_server_context(contender, self._collect, self._remember)
            else:
                context = contexts.psk_client_context(contender, self._issue, self._remember)
            self._contexts[contender] = context
        return self._contexts[contender]

    def explain(self, error: BaseException) -> str:
        """Why a run failed. OpenSSL only knows that a callback did, so SKA's reason goes first."""
        cause, self._key_error = self._key_error or error, None
        if isinstance(cause, KeyboardInterrupt):
            raise cause
        if isinstance(cause, SSL.Error) and cause.args and isinstance(cause.args[0], list):
            return ", ".join(reason for _, _, reason in cause.args[0])
        return str(cause) or type(cause).__name__

    def _remember(self, error: BaseException) -> None:
        self._key_error = error

    @cached_property
    def _device(self) -> tuple[Device, str]:
        if self._keying is None:
            raise FallbackError("this end has no SKA device")
        return Device.open(self._keying.home), self._keying.peer

    def _issue(self) -> tuple[bytes, bytes]:
        device, peer = self._device
        start = time.perf_counter()
        key = device.session(peer)
        self.key_ms = (time.perf_counter() - start) * 1000
        return key.id.encode(), key.reveal()

    def _collect(self, identity: bytes) -> bytes:
        device, peer = self._device
        start = time.perf_counter()
        key = device.collect(peer, identity.decode())
        self.key_ms = (time.perf_counter() - start) * 1000
        return key.reveal()
