"""Taking the keys out when no agent keeps them fresh. Nothing but an output can prevent it."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ska.agent.folder import REPORT, SPARE_REPORT, Folder
from ska.agent.outputs import report
from ska.agent.outputs.file import FileOutput
from ska.agent.outputs.output import Output
from ska.agent.outputs.report import Report, Row
from ska.agent.outputs.settings import File, Settings, StrongSwan, WireGuard
from ska.agent.outputs.strongswan import StrongSwanOutput
from ska.agent.outputs.wireguard import WireGuardOutput
from ska.common.logs import log
from ska.errors import SkaError, StorageError

_KINDS: dict[type, type[Output[Any]]] = {
    WireGuard: WireGuardOutput,
    StrongSwan: StrongSwanOutput,
    File: FileOutput,
}


def output_for(settings: Settings) -> Output[Any]:
    return _KINDS[type(settings)](settings)


def left_open(folder: Folder) -> tuple[Report | None, list[str]]:
    """Return the last agent's record, if any, and the problems of those that could not be read."""
    problems: list[str] = []
    for name in (REPORT, SPARE_REPORT):
        try:
            if found := report.load(folder, name):
                return found, problems
        except StorageError as error:
            problems.append(str(error))
    return None, problems


def close(folder: Folder, outputs: Sequence[Output[Any]], rows: Sequence[Row]) -> None:
    """Close all that can be closed, side by side, and then raise the first failure."""
    with ThreadPoolExecutor(max(len(outputs), 1)) as pool:
        closings = [pool.submit(output.close) for output in outputs]
    for each in closings:
        each.result()
    closed = [row._replace(closed=True, in_use=False) for row in rows]
    try:
        report.save(folder, Report([], closed, stopped=True), spare=True)
    except SkaError as error:
        # The keys are out. Without the record, the next start only closes them again.
        log("cannot record that the outputs are closed", logging.WARNING, reason=str(error))
