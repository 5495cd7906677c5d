"""A sweep of cells, and how long it will take."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from bench.net import Conditions
from bench.tls.contenders import Contender

LINUX_INITCWND = 10
SEGMENT_BYTES = 1448

# Rough figures, for the estimate only.
_CHAIN_BYTES = {
    "mldsa44": 10e3,
    "mldsa65": 14e3,
    "mldsa87": 19e3,
    "falcon512": 4e3,
    "falcon1024": 8e3,
    "sphincs128s": 24e3,
    "sphincs128f": 52e3,
    "sphincs192s": 49e3,
    "sphincs256s": 90e3,
}
_HOST_BYTES_PER_SECOND = {"loopback": 500e6, "link": 50e6}
_RUN_SECONDS = 0.005
_START_SECONDS = 4.0


@dataclass(frozen=True)
class Sweep:
    """Every contender under every combination of network, initial window and download size.

    The first contender is the baseline. No networks means plain loopback.
    """

    name: str
    contenders: Sequence[Contender]
    networks: Sequence[Conditions]
    runs: int
    sizes: Sequence[int] = (0,)
    windows: Sequence[int] = (LINUX_INITCWND,)

    def settings(self) -> Iterator[tuple[Conditions, int, int]]:
        return product(self.networks or [Conditions()], self.windows, self.sizes)

    @property
    def cells(self) -> int:
        return len(self.contenders) * len(list(self.settings()))


def _run_seconds(contender: Contender, network: Conditions, window: int, size: int) -> float:
    rtt, loss = network.rtt_ms / 1000, network.loss_pct / 100
    chain = _CHAIN_BYTES.get(contender.sig, 1e3) * (1 + contender.mutual)
    total = 2e3 + chain + 1e3 * contender.pad_kb + size
    segments = total / SEGMENT_BYTES
    slow_start = rtt * math.log2(max(1, segments / window))
    # Mathis and others: under loss, TCP moves about 1.22 / sqrt(loss) segments a round trip.
    recovery = rtt * segments * math.sqrt(loss) / 1.22
    on_wire = 8 * total / network.bits_per_second
    # A lost SYN or SYN-ACK costs a second, and the loss of a flight's tail costs a timeout.
    timeouts = loss * (2 + 8 * (0.2 + 2 * rtt)) / max(0.1, 1 - 2 * loss)
    return _RUN_SECONDS + 3.5 * rtt + max(slow_start, recovery, on_wire) + timeouts


def estimate_seconds(sweeps: Sequence[Sweep]) -> float:
    seconds = _START_SECONDS
    for sweep in sweeps:
        speed = _HOST_BYTES_PER_SECOND["link" if sweep.networks else "loopback"]
        seconds += sum(0.2 + network.rtt_ms / 1000 for network in sweep.networks)
        for contender, (network, window, size) in product(sweep.contenders, sweep.settings()):
            seconds += sweep.runs * (_run_seconds(contender, network, window, size) + size / speed)
    return seconds


def announce(sweeps: Sequence[Sweep]) -> str:
    seconds = estimate_seconds(sweeps)
    if seconds < 100:
        duration = f"{5 * math.ceil(seconds / 5)} seconds"
    elif seconds < 6000:
        duration = f"{seconds / 60:.0f} minutes"
    else:
        duration = f"{seconds / 3600:.1f} hours"
    cells = sum(sweep.cells for sweep in sweeps)
    connections = sum(sweep.cells * sweep.runs for sweep in sweeps)
    return f"{cells:,} cells, {connections:,} connections: this will take about {duration}"
