"""The cells that a set of options stands for, and how long they will take."""

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

from bench import options
from bench.net import Conditions
from bench.tls.contenders import SKA_PSK, STATIC_PSK, Contender
from bench.tls.stand_ins import STAND_IN_SIGNATURES

LINUX_INITCWND = 10
SEGMENT_BYTES = 1448
CONNECTIONS_IN_A_ROW = 25
HYBRID = "X25519MLKEM768"
# A PSK makes the connection quantum-safe, so the smallest key exchange will do.
SKA = ("X25519", SKA_PSK)
USUAL_PAIRS = [
    ("X25519", "p256"),
    (HYBRID, "p256"),
    (HYBRID, "mldsa65"),
    (HYBRID, "mldsa65-cached"),
    (HYBRID, "mldsa65-resumed"),
    ("X25519", STATIC_PSK),
]

# Rough figures, for the estimate only.
_HOST_BYTES_PER_SECOND = {"loopback": 500e6, "path": 50e6}
_CONNECTION_SECONDS = 0.003
_START_SECONDS = 3.0


class Setting(NamedTuple):
    """All that a cell shares with its rivals."""

    network: Conditions
    window: int
    size: int
    clients: int


@dataclass(frozen=True)
class Sweep:
    """Every contender in every setting. The first is the baseline. No networks means no path."""

    contenders: Sequence[Contender]
    networks: Sequence[Conditions]
    windows: Sequence[int]
    sizes: Sequence[int]
    clients: Sequence[int]
    connections: int
    """How many each client makes in a run."""
    runs: int

    @classmethod
    def of(cls, args: argparse.Namespace) -> Self:
        given = args.contender or ([(HYBRID, "p256")] if args.group or args.sig else USUAL_PAIRS)
        pairs = [pair for g, s in given for pair in product(args.group or [g], args.sig or [s])]
        if not (args.no_ska or any(sig == SKA_PSK for _, sig in pairs)):
            pairs.append(SKA)
        contenders = dict.fromkeys(
            Contender(group, sig)
            if sig in (SKA_PSK, STATIC_PSK)
            else Contender(group, sig, args.mutual, pad, not args.no_intermediate)
            for (group, sig), pad in product(pairs, args.pad or [0])
        )
        return cls(
            list(contenders),
            options.conditions(args) or ([Conditions()] if args.initcwnd else []),
            args.initcwnd or [LINUX_INITCWND],
            args.size or [0],
            args.clients or [1],
            args.connections or (CONNECTIONS_IN_A_ROW if args.clients else 1),
            args.runs,
        )

    def settings(self) -> Iterator[Setting]:
        axes = self.networks or [Conditions()], self.windows, self.sizes, self.clients
        return map(Setting._make, product(*axes))

    def seconds(self, replicates: int) -> float:
        starts = _START_SECONDS + sum(0.2 + network.rtt_ms / 1000 for network in self.networks)
        speed = _HOST_BYTES_PER_SECOND["path" if self.networks else "loopback"]
        one_of_each = sum(
            _waiting(contender, setting)
            + setting.clients * (_CONNECTION_SECONDS + setting.size / speed)
            for contender, setting in product(self.contenders, self.settings())
        )
        return min(replicates, self.runs) * starts + self.runs * self.connections * one_of_each


def _waiting(contender: Contender, setting: Setting) -> float:
    """How long one connection waits for the network."""
    network = setting.network
    rtt, loss = network.rtt_ms / 1000, network.loss_pct / 100
    total = 3e3 + 1e3 * contender.pad_kb + setting.size
    if (sizes := STAND_IN_SIGNATURES.get(contender.signature)) and not contender.resumed:
        one = sizes.key_bytes + sizes.output_bytes
        total += (1 + contender.mutual) * ((1 + contender.intermediate) * one + sizes.output_bytes)
    segments = total / SEGMENT_BYTES
    slow_start = rtt * math.log2(max(1, segments / setting.window))
    # Mathis and others: under loss, TCP moves about 1.22 / sqrt(loss) segments a round trip.
    recovery = rtt * segments * math.sqrt(loss) / 1.22
    on_wire = 8 * total * setting.clients / network.bits_per_second
    # A lost SYN or SYN-ACK costs a second, and the loss of a flight's tail costs a timeout.
    timeouts = loss * (2 + 8 * (0.2 + 2 * rtt)) / max(0.1, 1 - 2 * loss)
    return 4 * rtt + max(slow_start, recovery, on_wire) + timeouts


def announce(sweeps: Sequence[Sweep], replicates: int) -> str:
    seconds = sum(sweep.seconds(replicates) for sweep in sweeps)
    if seconds < 100:
        duration = f"{5 * math.ceil(seconds / 5)} seconds"
    elif seconds < 6000:
        duration = f"{seconds / 60:.0f} minutes"
    else:
        duration = f"{seconds / 3600:.1f} hours"
    counts = [
        sweep.runs * sweep.connections * setting.clients
        for sweep in sweeps
        for _, setting in product(sweep.contenders, sweep.settings())
    ]
    return f"{len(counts):,} cells, {sum(counts):,} connections: this will take about {duration}"
