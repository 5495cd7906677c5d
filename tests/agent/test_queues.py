import asyncio
import threading

from ska.agent.consumers.queues import MAX_NEW_QUEUES, MAX_THREADS, Queues
from ska.errors import Unavailable


def test_queues_that_all_hang_take_a_bounded_number_of_threads_and_all_go_on_afterwards():
    free, running, most = threading.Event(), [], []

    def take(items):
        running.append(None)
        most.append(len(running))
        free.wait()
        running.pop()
        return items

    async def crowd(queues, size):
        free.clear()
        asked = [asyncio.create_task(queues.join(n, take, [str(n)])) for n in range(size)]
        while len(running) < expected:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        free.set()
        return await asyncio.gather(*asked, return_exceptions=True)

    async def main():
        nonlocal expected
        queues, size = Queues(), 2 * MAX_THREADS
        # None has given a key yet, so each may be waiting for the key server.
        outcomes = await crowd(queues, size)
        assert sum(isinstance(each, Unavailable) for each in outcomes) == size - MAX_NEW_QUEUES
        for n in range(size):
            await queues.join(n, take, [""])
        expected = MAX_THREADS
        assert await crowd(queues, size) == [[str(n)] for n in range(size)]

    expected = MAX_NEW_QUEUES
    asyncio.run(main())
    assert max(most) == MAX_THREADS
