import asyncio
import os
from types import SimpleNamespace

import uvloop

from ska.agent import control


def test_a_reload_is_served_whatever_has_taken_the_descriptor_in_the_address(tmp_path, monkeypatch):
    folder, reloads, close = SimpleNamespace(running=str(tmp_path), home=""), [], os.close

    async def reload():
        reloads.append(True)

    async def run():
        with open(os.devnull) as other, monkeypatch.context() as patch:
            taken = []
            patch.setattr(os, "close", lambda fd: taken.append(os.dup2(other.fileno(), fd)))
            async with control.serving(folder, reload):
                patch.undo()
                await asyncio.to_thread(control.reload, folder)
            close(*taken)

    uvloop.run(run())
    assert (reloads, os.listdir(tmp_path)) == ([True], [])
