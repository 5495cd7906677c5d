"""Small helpers for the tests of device and protocol."""

import itertools
import multiprocessing
import os
import signal
from pathlib import Path

from ska.device.home import slots
from ska.device.home.folder import Home, state_change
from ska.protocol import envelope, labels
from ska.protocol.envelope import Letter, Pass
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
        for name in ("write", "pwrite", "fsync", "fdatasync", "replace", "unlink"):
            setattr(os, name, fatal(getattr(os, name)))
        action()

    process = fork(doomed)
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def document(path):
    """The JSON text in a file of a home. That of links lacks the nodes in their tip."""
    raw = Path(path).read_bytes()
    return found.body if (found := slots.newest(raw)) else raw


def flipped(data, position):
    altered = bytearray(data)
    altered[position] ^= 1
    return bytes(altered)


def state_of(home):
    with Home(home).files() as files:
        return files.find_state()


def change_state(home, **changes):
    with Home(home).files() as files:
        files.save(state_change(files.state()._replace(**changes)))


def opened(site, request, answer):
    """Return the message and its answer, as the server sees them inside their envelopes."""
    visit = site.service.door.open(request)
    receipt = envelope.open_answer(visit.holder.door_key, request, answer)
    return visit.letter.message, receipt.answer


def wrapped(site, device_id, mac_key, message):
    """Return a good envelope around any message, and its key."""
    key = envelope.door_key(mac_key)
    sealed = Pass(device_id, 0, key).seal(site.directory.key(labels.PASS_KEY), os.urandom)
    return envelope.create_request(sealed, key, Letter(b"", message), os.urandom), key


def ask(site, device_id, mac_key, message):
    request, key = wrapped(site, device_id, mac_key, message)
    return envelope.open_answer(key, request, site.service.answer(request).body)


def with_message(site, request, message):
    """Return the envelope with another message, as whoever has its door key could."""
    visit = site.service.door.open(request)
    letter = visit.letter._replace(message=message)
    sealed_pass = envelope.unverified_pass(request)
    return envelope.create_request(sealed_pass, visit.holder.door_key, letter, os.urandom)


def answering(site, request, answer):
    """Return a good envelope around any answer to `request`."""
    door = site.service.door
    visit = door.open(request)
    return door.seal(visit, door.hear(visit), envelope.Status.ANSWERED, answer)


class Material(Observer):
    def __init__(self):
        self.seen = {}

    def material(self, kind, algorithm, value):
        self.seen.setdefault(kind, []).append(value)
