"""All of the agent's outputs: starting, changing, recording and closing them."""

import asyncio
import logging
from collections.abc import Sequence

from ska.agent.folder import Folder
from ska.agent.outputs import closing, report
from ska.agent.outputs.channel import Channel
from ska.agent.outputs.keeper import Keeper, Surroundings
from ska.agent.outputs.report import Report, Row
from ska.agent.outputs.settings import Settings
from ska.common.logs import log
from ska.common.threads import in_thread
from ska.errors import SkaError


class Keepers:
    def __init__(self, around: Surroundings) -> None:
        self.crashed: asyncio.Future[None] = asyncio.Future()
        """Only a bug settles this."""
        self._around = around
        self._folder = Folder(around.device.home)
        self._keepers: dict[tuple[str, ...], Keeper] = {}
        self._running: dict[Keeper, asyncio.Task[None]] = {}
        self._channels: dict[int, Channel] = {}
        self._unclosed: list[Settings] = []
        """Outputs that the settings no longer have, and that may still hold a key."""
        self._saved: Report | None = None
        self._writing = asyncio.Lock()

    def problems(self) -> list[str]:
        return [problem for keeper in self._keepers.values() for problem in keeper.problems]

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
        places = {each.place: each for each in wanted}
        gone = [self._keepers.pop(place) for place in self._keepers.keys() - places.keys()]
        self._unclosed += [keeper.settings for keeper in gone]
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
        idle = [*self._unclosed, *(each for each in wanted if each.place not in self._keepers)]
        outputs = [keeper.output for keeper in self._keepers.values()]
        if outputs := [*outputs, *map(closing.output_for, idle)]:
            async with self._writing:
                closing.close(self._folder, outputs, rows)

    async def _retire(self, keeper: Keeper) -> None:
        keeper.stop()
        await self._running.pop(keeper)
        try:
            await in_thread(keeper.output.close)
            self._unclosed.remove(keeper.settings)
        except SkaError as error:
            log("cannot close an output", logging.ERROR, reason=str(error))

    def _ended(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()) and not self.crashed.done():
            self.crashed.set_exception(error)
