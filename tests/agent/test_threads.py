import asyncio
import threading

import pytest

from ska.common import threads
from ska.common.threads import in_thread


def test_a_thread_is_used_again_and_work_never_waits_for_other_work(monkeypatch):
    monkeypatch.setattr(threads, "_LINGER_SECONDS", 3)

    async def main():
        first = await in_thread(threading.current_thread)
        assert await in_thread(threading.current_thread) is first
        meeting = threading.Barrier(20, timeout=60)
        assert sorted(await asyncio.gather(*(in_thread(meeting.wait) for _ in range(20)))) == [
            *range(20)
        ]
        return first

    first = asyncio.run(main())
    first.join(60)
    assert not first.is_alive()


def test_no_work_is_lost_to_a_thread_that_is_about_to_end(monkeypatch):
    monkeypatch.setattr(threads, "_LINGER_SECONDS", 0.00005)

    async def main():
        async with asyncio.timeout(120):
            return [await in_thread(int, n) for n in range(500)]

    assert asyncio.run(main()) == [*range(500)]


def test_an_error_is_raised_to_the_caller_and_an_unwanted_result_is_dropped():
    async def main():
        troubles, free = [], threading.Event()
        asyncio.get_running_loop().set_exception_handler(lambda _, facts: troubles.append(facts))
        with pytest.raises(ValueError, match="literal"):
            await in_thread(int, "x")
        unwanted = in_thread(free.wait)
        unwanted.cancel()
        free.set()
        await asyncio.sleep(0.1)
        return troubles

    assert asyncio.run(main()) == []
