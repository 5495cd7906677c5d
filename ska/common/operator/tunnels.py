"""Putting together what the two agents of each pair have reported."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

from ska.protocol.admin import Report
from ska.protocol.sync import Output

_SILENT_SECONDS = 900
_ABSENT = Output("", "", "unreported", "")


class Tunnel(NamedTuple):
    device: str
    peer: str
    kind: str
    healthy: bool
    output: str
    state: str
    peer_output: str
    peer_state: str
    problem: str | None


def pair_up(reports: Iterable[Report]) -> list[Tunnel]:
    """Unhealthy ones come first."""
    ends: dict[tuple[str, str, str], tuple[list[Output], list[Output]]] = defaultdict(
        lambda: ([], [])
    )
    for report in reports:
        first, second = sorted((report.device, report.peer))
        for output in sorted(report.outputs):
            if report.silent_for > _SILENT_SECONDS:
                problem = f"not heard from for {report.silent_for // 60} minutes"
                output = output._replace(state="silent", problem=problem)
            ends[first, second, output.kind][report.device != first].append(output)
    tunnels = []
    for (device, peer, kind), both in ends.items():
        for own, other in zip_longest(*both, fillvalue=_ABSENT):
            told = ((device, own.problem), (peer, other.problem))
            problem = " ".join(f"{name}: {text}" for name, text in told if text)
            healthy = own.state == other.state == "fresh" and not problem
            tunnels.append(
                Tunnel(
                    device,
                    peer,
                    kind,
                    healthy,
                    own.name,
                    own.state,
                    other.name,
                    other.state,
                    problem or None,
                )
            )
    return sorted(tunnels, key=lambda each: (each.healthy, each.device, each.peer))
