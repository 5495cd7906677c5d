"""A clock that the soak can step for one process, leaving the machine's alone."""

import mmap
import os
import struct
import time

VARIABLE = "SOAK_CLOCK"
_OFFSET = struct.Struct("d")


class Clock:
    def __init__(self, path):
        path.write_bytes(_OFFSET.pack(0))
        self._path = path
        self.command_prefix = ["env", f"{VARIABLE}={path}"]

    def set(self, offset):
        with self._path.open("r+b") as file:
            file.write(_OFFSET.pack(offset))


def follow():
    """Put this process on the clock that its environment names."""
    with open(os.environ[VARIABLE], "rb") as file:
        shared = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    real = time.time
    time.time = lambda: real() + _OFFSET.unpack(shared)[0]
