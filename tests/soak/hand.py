"""A process that works on devices' homes through the library, one JSON order a line."""

import json
import re
import subprocess
import sys
import threading

from ska import Device
from ska.errors import SkaError, StorageError
from tests.soak import clock

TIMEOUT = 5


class Failed(Exception):
    """An order failed in one of the ways that SKA allows, or its process was killed."""


class Hand:
    def __init__(self, own_clock, log):
        self.clock = own_clock
        self.busy = threading.Event()
        self._log = log
        self.process = None

    def order(self, *words):
        if self.process is None:
            argv = [*self.clock.command_prefix, sys.executable, "-m", __name__]
            with self._log.open("ab") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                self.process = subprocess.Popen(argv, **pipes)
            assert self.process.stdout.readline() == b"ready\n", self._log.read_text()
        try:
            self.process.stdin.raw.write(json.dumps(words).encode() + b"\n")
            self.busy.set()
            line = self.process.stdout.readline()
        except BrokenPipeError:
            line = b""
        finally:
            self.busy.clear()
        if not line.endswith(b"\n"):
            assert self.close() == -9, f"a device crashed: {self._log.read_text()}"
            raise Failed("killed")
        error, result = json.loads(line)
        if error:
            raise Failed(error)
        return result

    def close(self):
        process, self.process = self.process, None
        if process:
            process.stdin.raw.close()
            process.stdout.close()
            return process.wait()
        return None


def describe(error):
    if away := re.search("cannot (?:reach|use) its (vault|store)", str(error)):
        return f"{away[1]} away"
    return getattr(error, "reason", type(error).__name__)


def _perform(devices, verb, home, *arguments):
    if verb == "enrol":
        try:
            Device.enroll(*arguments, home, timeout=TIMEOUT)
        except StorageError as error:
            # An earlier try may have been killed after its last write.
            if "already holds the device" not in str(error):
                raise
        return None
    if home not in devices:
        devices[home] = Device.open(home, timeout=TIMEOUT)
    keys = getattr(devices[home], verb)(*arguments)
    if verb in ("sync", "rekey"):
        return None
    return [(key.id, key.reveal().hex()) for key in keys]


def _serve():
    clock.follow()
    devices = {}
    print("ready", flush=True)
    for line in sys.stdin:
        try:
            answer = None, _perform(devices, *json.loads(line))
        except SkaError as error:
            answer = describe(error), None
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
