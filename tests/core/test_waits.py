"""A stopped process, as by Ctrl-Z, holds nobody up for longer than they would wait."""

import os
import signal
from contextlib import contextmanager
from functools import partial

import pytest

from ska.common import files
from ska.errors import Unavailable
from ska.protocol.observer import Observer
from tests.core.support import fork
from tests.harness import agree

# The tests measure no time: a wait that ignores `timeout` runs into this.
pytestmark = pytest.mark.timeout(files.LOCK_SECONDS - 1, func_only=True)


class Stopping(Observer):
    def __init__(self, at):
        self._at = at

    def stage(self, name):
        if name == self._at:
            stop()
        return super().stage(name)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


@contextmanager
def stopped(action):
    """Run `action` in a child until it stops itself. Afterwards it goes on, and must succeed."""
    process = fork(action)
    try:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)
        process.join()
    assert process.exitcode == 0


def test_a_stopped_call_delays_only_other_calls(live):
    alice, bob, carol = (live.enrol() for _ in range(3))
    agree(alice, bob)
    offered = carol.session(alice.name)
    with stopped(lambda: live.open(alice.home, observer=Stopping("wrap")).rekey()):
        hasty = live.open(alice.home, timeout=0.1)
        agree(hasty, bob)
        assert hasty.status().problems == []
        for attempt in (
            hasty.rekey,
            partial(hasty.session, carol.name),
            partial(hasty.collect, carol.name, offered.id),
            partial(live.use, live.invite(), alice.home, timeout=0.1),
        ):
            with pytest.raises(Unavailable, match="Ctrl-Z"):
                attempt()
    assert alice.collect(carol.name, offered.id).reveal() == offered.reveal()


def test_a_stopped_write_is_waited_for_no_longer_than_the_timeout(live):
    alice, bob = live.enrol(timeout=0.1), live.enrol()
    agree(alice, bob)

    def issue():
        sync = os.fdatasync

        def stopping(fd):
            os.fdatasync = sync
            stop()
            sync(fd)

        os.fdatasync = stopping
        alice.session(bob.name)

    with stopped(issue):
        for attempt in (alice.session, partial(live.open, alice.home, timeout=0.1)):
            with pytest.raises(Unavailable, match="Ctrl-Z"):
                attempt()
    agree(alice, bob)
