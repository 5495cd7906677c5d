"""Taking the keys out when no agent keeps them fresh. Nothing but `wg` itself can prevent it."""

import logging
from base64 import b64decode
from collections.abc import Sequence

from ska.agent.folder import REPORT, SPARE_REPORT, Folder
from ska.agent.outputs.wireguard import report, tool
from ska.agent.outputs.wireguard.report import Report, Row
from ska.agent.outputs.wireguard.settings import WireGuard
from ska.common.logs import log
from ska.errors import SkaError, StorageError


def left_open(folder: Folder) -> tuple[list[Row] | None, list[str]]:
    """Return the tunnels that the last agent did not close, or None if no record says.

    With them come the problems of the records that could not be read.
    """
    problems: list[str] = []
    for name in (REPORT, SPARE_REPORT):
        try:
            if found := report.load(folder, name):
                return [] if found.stopped else list(found.rows), problems
        except StorageError as error:
            problems.append(str(error))
    return None, problems


def listed(interfaces: Sequence[WireGuard]) -> list[Row]:
    return [
        Row(each.interface, peer.name, tool.spell(peer.public_key), each.timing.period)
        for each in interfaces
        for peer in each.peers
    ]


def close(folder: Folder, rows: Sequence[Row]) -> None:
    """Close all that can be closed, and then raise the first failure."""
    failures = []
    for name in {row.interface for row in rows}:
        try:
            tool.close(name, [b64decode(row.public_key) for row in rows if row.interface == name])
        except SkaError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    closed = [row._replace(closed=True, handshake=False) for row in rows]
    try:
        report.save(folder, Report(closed, stopped=True), spare=True)
    except SkaError as error:
        # The keys are out. Without the record, the next start only closes them again.
        log("cannot record that the tunnels are closed", logging.WARNING, reason=str(error))
