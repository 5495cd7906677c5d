"""Keys agreed between two devices, and checked."""

from bench.errors import BenchError
from ska import Device


def agree(issuer: Device, collector: Device, count: int = 1) -> None:
    """Issue `count` keys at one device, collect them at the other, and compare them."""
    issued = issuer.sessions(collector.name, count)
    collected = collector.collect_many(issuer.name, [key.id for key in issued])
    if [key.reveal() for key in issued] != [key.reveal() for key in collected]:
        raise BenchError("two devices hold different keys; this is a fault in SKA")
