"""Small helpers for the tests of device and protocol."""

import itertools
import multiprocessing
import os
import signal
from pathlib import Path

from ska.protocol.observer import Observer


def fork(function, *args):
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    return process


def killed(step, action):
    """Run `action` in a child, with `kill -9` before its `step`-th act on disk. Say if it came."""
    steps = itertools.count()

    def fatal(function):
        def wrapper(*args, **kwargs):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return wrapper

    def doomed():
        for name in ("write", "fsync", "replace", "unlink"):
            setattr(os, name, fatal(getattr(os, name)))
        action()

    process = fork(doomed)
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def flipped(data, position):
    altered = bytearray(data)
    altered[position] ^= 1
    return bytes(altered)


class Material(Observer):
    def __init__(self):
        self.seen = {}

    def material(self, kind, algorithm, value):
        self.seen.setdefault(kind, []).append(value)
