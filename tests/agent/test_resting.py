"""A keeper whose output is always at rest, so that only its own events can make it survey."""

import asyncio
from contextlib import asynccontextmanager

from bench.baselines.agent_hub import Memory
from bench.baselines.hub import StaticKeys
from ska.agent.directory import Directory
from ska.agent.links import Prospects
from ska.agent.metrics import Metrics
from ska.agent.outputs.channel import Channel
from ska.agent.outputs.keeper import Keeper, Surroundings
from ska.agent.outputs.refresh import Timing
from ska.agent.outputs.settings import Peer, WireGuard
from ska.common.addresses import Address


class Recorded(Memory):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.calls, self.last = [], None

    def survey(self):
        self.calls.append("survey")
        return super().survey()

    def install(self, keys):
        self.calls.append("install")
        super().install(keys)
        (self.last,) = keys.values()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def keyed_pair(site, timing):
    """Yield alice's keeper and prospects, and bob's keeper."""
    ends = [(site.enrol(name), StaticKeys.generate(), Channel(0)) for name in ("alice", "bob")]
    keepers, prospects = [], [Prospects(), Prospects()]
    for side, (device, own, channel) in enumerate(ends):
        other, theirs, far = ends[1 - side]
        peer = Peer(other.name, theirs.public, Address("127.0.0.1", far._socket.getsockname()[1]))
        directory = Directory(device, prospects[side])
        around = Surroundings(device, device.gate_key(), prospects[side], directory, Metrics())
        keepers.append(Keeper(Recorded(WireGuard("wg", 0, timing, (peer,)), own), channel, around))
    running = asyncio.gather(*(keeper.run() for keeper in keepers))
    alice, bob = keepers
    try:
        await until(lambda: alice.output.key and alice.output.key == bob.output.key)
        yield alice, prospects[0], bob
    finally:
        for keeper, (*_, channel) in zip(keepers, ends, strict=True):
            keeper.stop()
            channel.close()
        await running


def test_keys_are_refreshed_and_one_past_its_age_is_closed(deploy):
    async def scenario():
        async with keyed_pair(deploy(), Timing(0.4, 4)) as (alice, _, bob):
            first = alice.output.key
            await until(lambda: first != alice.output.key == bob.output.key)
            bob.stop()
            await until(lambda: not alice.output.last.id)
            calls = " ".join(alice.output.calls)
            assert calls.count("install") == calls.count("survey install") >= 3

    asyncio.run(scenario())


def test_nothing_is_read_until_a_refusal_cuts_the_tunnel(deploy):
    async def scenario():
        async with keyed_pair(deploy(), Timing(600, 660)) as (alice, prospects, _):
            before = len(alice.output.calls)
            await asyncio.sleep(3.2)
            # A datagram that came during the last write may have woken it once more.
            assert len(alice.output.calls) - before <= 1
            prospects.judge("bob", "bob is revoked")
            await until(lambda: alice.output.last.cut and not alice.output.last.id)

    asyncio.run(scenario())
