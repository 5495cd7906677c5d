"""What an emulated path does to packets."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from bench.errors import UsageError

MTU = 1500
BUFFER_PACKETS = 1000
UNLIMITED_MBIT = 100_000


@dataclass(frozen=True)
class Conditions:
    """Each direction gets half of the round trip and jitter, and the whole loss and rate."""

    rtt_ms: float = 0.0
    loss_pct: float = 0.0
    rate_mbit: float | None = None
    jitter_ms: float = 0.0

    def __post_init__(self) -> None:
        if self.jitter_ms > self.rtt_ms:
            raise UsageError(
                f"a jitter of {self.jitter_ms:g} ms needs a round trip at least as long, "
                f"not {self.rtt_ms:g} ms. Raise --rtt."
            )

    @property
    def params(self) -> dict[str, Any]:
        """These conditions as parameters of a result cell."""
        return asdict(self)

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Self:
        return cls(**{f.name: params[f.name] for f in fields(cls) if f.name in params})

    @property
    def bits_per_second(self) -> float:
        return (self.rate_mbit or UNLIMITED_MBIT) * 1e6

    @property
    def queue_packets(self) -> int:
        """The packets in flight on a full path, plus a router's buffer. More are dropped."""
        return BUFFER_PACKETS + int(self.bits_per_second * self.rtt_ms / 2000 / (8 * MTU))

    def __str__(self) -> str:
        parts = {
            "{:g} ms": self.rtt_ms,
            "±{:g} ms": self.jitter_ms,
            "{:g}% loss": self.loss_pct,
            "{:g} Mbit/s": self.rate_mbit,
        }
        return ", ".join(text.format(value) for text, value in parts.items() if value) or "ideal"
