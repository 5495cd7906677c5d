"""`kill -9`, or Ctrl-Z, at a chosen step of a real command."""

import itertools
import multiprocessing
import os
import signal
import sys

from ska import cli

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [__name__, "ska.cli.server", "ska.cli.device", "ska.common.pki", "psycopg", "httpx", "httpcore"]
)
_STEPS = {"fsync", "fdatasync", "mkdir", "rename", "replace", "rmdir", "unlink", "execute"}
_STEPS |= {"Cursor.execute", "Connection.commit"}  # PostgreSQL's client is in Python.


def start(*words, step=0, number=signal.SIGKILL, counting=_STEPS):
    """Run `ska WORDS`, which gets the signal just before its nth statement or change on disk."""
    process = _FORKS.Process(target=_run, args=(list(map(str, words)), step, number, counting))
    process.start()
    return process


def was_killed(*words, step):
    """Return False if the command succeeded in fewer steps."""
    process = start(*words, step=step)
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def _run(words, step, number, counting):
    steps = itertools.count(1)

    def watch(frame, event, function):
        if event == "c_call":
            is_step = function.__name__ in counting and not isinstance(
                function.__self__, str | bytes
            )
        else:
            is_step = event == "call" and frame.f_code.co_qualname in counting
        if is_step and next(steps) == step:
            os.kill(os.getpid(), number)

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.argv = ["ska", *words]
    sys.setprofile(watch if step else None)
    cli.main()
