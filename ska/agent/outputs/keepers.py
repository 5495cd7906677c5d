"""All of the agent's outputs: starting, changing, recording and closing them."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ska.agent.folder import Folder
from ska.agent.outputs import closing, report
from ska.agent.outputs.channel import Channel
from ska.agent.outputs.keeper import Keeper, Surroundings
from ska.agent.outputs.output import Output
from ska.agent.outputs.report import Report, Row
from ska.agent.outputs.settings import Settings
from ska.common.logs import log
from ska.common.threads import in_thread
from ska.errors import SkaError

_CLOSE_AGAIN_SECONDS = 5


class Keepers:
    def __init__(self, around: Surroundings) -> None:
        self.crashed: asyncio.Future[None] = asyncio.Future()
        """Only a bug settles this."""
        self._around = around
        self._folder = Folder(around.device.home)
        self._keepers: dict[tuple[str, ...], Keeper] = {}
        self._running: dict[Keeper, asyncio.Task[None]] = {}
        self._channels: dict[int, Channel] = {}
        left = closing.left_open(self._folder)[0]
        self._unclosed = dict.fromkeys(left.outputs if left and not left.stopped else (), "")
        """Outputs that have no keeper and may still hold a key, and what went wrong."""
        self._applying = asyncio.Lock()
        self._saved: Report | None = None
        self._writing = asyncio.Lock()

    def problems(self) -> list[str]:
        kept = [problem for keeper in self._keepers.values() for problem in keeper.problems]
        return [*kept, *filter(None, self._unclosed.values())]

    def rows(self) -> list[Row]:
        return [row for keeper in self._keepers.values() for row in keeper.rows()]

    async def prepare(self, wanted: Sequence[Settings]) -> None:
        """Do all that can fail, and nothing that `apply` or `tidy` does not finish."""
        await asyncio.gather(*(in_thread(closing.output_for(each).check) for each in wanted))
        for port in {each.port for each in wanted} - self._channels.keys():
            self._channels[port] = Channel(port)
        # On disk before any real key is in, so that `--close` knows of them all.
        await self.record(wanted, spare=True)

    async def apply(self, wanted: Sequence[Settings]) -> None:
        async with self._applying:
            await self._apply({each.place: each for each in wanted})

    async def finish_closing(self) -> None:
        """Nothing else would take a removed output's last key out."""
        while True:
            async with self._applying:
                outputs = map(closing.output_for, list(self._unclosed))
                await asyncio.gather(*map(self._close_removed, outputs))
            await asyncio.sleep(_CLOSE_AGAIN_SECONDS)

    async def _apply(self, places: Mapping[tuple[str, ...], Settings]) -> None:
        gone = [self._keepers.pop(place) for place in self._keepers.keys() - places.keys()]
        self._unclosed = {
            old: why for old, why in self._unclosed.items() if old.place not in places
        }
        self._unclosed |= {keeper.settings: "" for keeper in gone}
        await asyncio.gather(*map(self._retire, gone))
        for place, settings in places.items():
            channel = self._channels[settings.port]
            if keeper := self._keepers.get(place):
                keeper.change(settings, channel)
            else:
                keeper = Keeper(closing.output_for(settings), channel, self._around)
                self._keepers[place] = keeper
        new = [keeper for keeper in self._keepers.values() if keeper not in self._running]
        await asyncio.gather(*(keeper.reconcile() for keeper in new))
        for keeper in new:
            self._running[keeper] = asyncio.create_task(keeper.run())
            self._running[keeper].add_done_callback(self._ended)

    def tidy(self) -> None:
        for port in [port for port, channel in self._channels.items() if not channel.users]:
            self._channels.pop(port).close()

    async def record(self, coming: Sequence[Settings] = (), *, spare: bool = False) -> None:
        async with self._writing:
            present = (keeper.settings for keeper in self._keepers.values())
            outputs = list(dict.fromkeys((*present, *self._unclosed, *coming)))
            latest = Report(outputs, self.rows(), stopped=not outputs)
            if spare or latest != self._saved:
                await in_thread(report.save, self._folder, latest, spare=spare)
                self._saved = latest

    async def close(self, wanted: Sequence[Settings]) -> None:
        """Close what runs, and whatever of `wanted` never came to."""
        rows = self.rows()
        for keeper in self._keepers.values():
            keeper.stop()
        self.tidy()
        # Not cancelled: a write that was under way would land after the closing one.
        await asyncio.gather(*self._running.values(), return_exceptions=True)
        idle = {*self._unclosed, *(each for each in wanted if each.place not in self._keepers)}
        outputs = [keeper.output for keeper in self._keepers.values()]
        if outputs := [*outputs, *map(closing.output_for, idle)]:
            async with self._writing:
                closing.close(self._folder, outputs, rows)

    async def _retire(self, keeper: Keeper) -> None:
        keeper.stop()
        await self._running.pop(keeper)
        await self._close_removed(keeper.output)

    async def _close_removed(self, output: Output[Any]) -> None:
        settings = output.settings
        try:
            await in_thread(output.close)
            del self._unclosed[settings]
        except SkaError as error:
            problem = f"{settings.name} has left the settings, and is not yet closed: {error}"
            if problem != self._unclosed[settings]:
                log(problem, logging.ERROR)
            self._unclosed[settings] = problem

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self.crashed.done():
            self.crashed.set_exception(error)
