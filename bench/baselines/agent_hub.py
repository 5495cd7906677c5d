"""A hub that `ska agent` keys. Its spokes run the agent's own keeper, all in one thread."""

import asyncio
import threading
from collections.abc import Mapping
from pathlib import Path
from subprocess import Popen
from typing import cast

import psutil

from bench.baselines.hub import Hub, Place, StaticKeys
from ska import Device, __version__
from ska.agent import config
from ska.agent.directory import Directory
from ska.agent.folder import Folder
from ska.agent.links import Prospects
from ska.agent.metrics import Metrics
from ska.agent.outputs import wg
from ska.agent.outputs.channel import Channel
from ska.agent.outputs.keeper import Keeper, Surroundings
from ska.agent.outputs.output import Key, Output, Slot, Survey
from ska.agent.outputs.refresh import Timing
from ska.agent.outputs.settings import Peer, WireGuard
from ska.agent.throwaway import AgentProcess
from ska.common.addresses import Address
from ska.protocol.crypto.secret import Secret
from ska.server.throwaway import throwaway

_HUB = "hub"


class Memory(Output[WireGuard]):
    """A spoke's end of its tunnel."""

    def __init__(self, settings: WireGuard, own: StaticKeys) -> None:
        super().__init__(settings)
        self.key: Secret | None = None
        self._own, self._hub = own, settings.peers[0].public_key

    def check(self) -> None:
        pass

    def survey(self) -> Survey:
        return Survey({self._hub: Slot(self.key)}, "", self._own.private)

    def is_at_rest(self) -> bool:
        return True

    def install(self, keys: Mapping[bytes, Key]) -> None:
        self.key = keys[self._hub].secret

    def close(self) -> None:
        self.key = None


class AgentHub(Hub):
    version = f"ska {__version__}"

    def __init__(self, place: Place, tunnels: int, period: int) -> None:
        super().__init__(place, tunnels)
        stack, folder = self.stack, self.folder
        hub = Peer(_HUB, self.own.public, Address("127.0.0.1", self.port))
        settings = WireGuard("spoke", self.port, Timing(period, period + config.GRACE), (hub,))
        self._outputs = [Memory(settings, spoke) for spoke in self.spokes]
        names = [f"spoke{number}" for number in range(tunnels)]
        with self.space.entered():
            server, _ = stack.enter_context(throwaway())
            invites = {name: folder / f"{name}.invite" for name in (_HUB, *names)}
            server.invite_many(invites)
            _, *self._devices = (
                stack.enter_context(Device.enroll(invite, folder / name))
                for name, invite in invites.items()
            )
            agent = AgentProcess(folder / _HUB)
            Path(Folder(str(agent.home)).path, config.FILE).write_text(self._toml(names, period))
            started = stack.enter_context(agent).process
            self.process = psutil.Process(cast("Popen[bytes]", started).pid)
            self._loop = asyncio.new_event_loop()
            self._running: list[tuple[Keeper, Channel, asyncio.Task[None]]] = []
            self._ending = asyncio.Event()
            thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()])
            thread.start()
        stack.callback(self._loop.close)
        stack.callback(thread.join)
        stack.callback(self._loop.call_soon_threadsafe, self._ending.set)

    def start_spoke(self, number: int) -> None:
        self._loop.call_soon_threadsafe(self._begin, number)

    def spoke_key(self, number: int) -> Secret | None:
        return self._outputs[number].key

    def _toml(self, names: list[str], period: int) -> str:
        lines = [f"[wireguard.{self.interface}]", f"port = {self.port}", f"period = {period}"]
        for port, (name, spoke) in enumerate(zip(names, self.spokes, strict=True), self.port + 1):
            key, address = wg.spell(spoke.public), f"127.0.0.1:{port}"
            lines.append(f'peers.{name} = {{ public_key = "{key}", address = "{address}" }}')
        return "\n".join(lines)

    def _begin(self, number: int) -> None:
        device, prospects = self._devices[number], Prospects()
        channel = Channel(self.port + 1 + number)
        directory = Directory(device, prospects)
        around = Surroundings(device, device.gate_key(), prospects, directory, Metrics())
        keeper = Keeper(self._outputs[number], channel, around)
        self._running.append((keeper, channel, asyncio.create_task(keeper.run())))

    async def _serve(self) -> None:
        await self._ending.wait()
        for keeper, channel, _ in self._running:
            keeper.stop()
            channel.close()
        # The keepers, and any key that one is taking.
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
