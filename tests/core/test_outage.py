"""While its link is live, a key request waits two seconds for the server, and then leaves it be."""

import socket
import threading
import time
from contextlib import closing

import pytest

from ska.device.home.contact import RETRY_SECONDS, SYNC_SECONDS
from ska.errors import Unavailable
from tests.core.support import change_state
from tests.fleet.support import DAY
from tests.harness import agree
from tests.harness.transports import Direct

# Nothing is timed closely: a wait that ignores its bound is for ever, or for `timeout`.
pytestmark = pytest.mark.timeout(30, func_only=True)
FOR_EVER = 3600


class Hung:
    """A transport whose every request takes all the time that it is given."""

    def __init__(self, site):
        self._site, self.waits = site, []

    def exchange(self, request, patience):
        self.waits.append(patience)
        self._site.time.advance(patience)
        raise Unavailable("no answer; try again")

    def close(self):
        pass


@pytest.mark.parametrize("since", [SYNC_SECONDS, 1.5 * DAY], ids=["sync", "renewal and rekey"])
@pytest.mark.parametrize("act", ["issue", "collect"])
def test_one_request_waits_two_seconds_and_then_no_process_does_for_a_while(site, pair, since, act):
    alice, bob = pair
    agree(alice, bob), agree(bob, alice)
    keys, hung = bob.sessions("alice", 9), Hung(site)

    def waited():
        hung.waits.clear()
        device = site.open(alice.home, transport=hung)
        device.session("bob") if act == "issue" else device.collect("bob", keys.pop().id)
        return sum(hung.waits)

    site.time.advance(since)
    for _ in range(2):
        assert 0 < waited() <= 2
        assert waited() == 0
        site.time.advance(RETRY_SECONDS / 2)
        assert waited() == 0
        site.time.advance(RETRY_SECONDS / 2)
    assert "no answer" in alice.status().sync_failure
    agree(alice, bob)
    assert alice.status().sync_failure is None


@pytest.fixture
def silent():
    """A server that accepts, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"https://127.0.0.1:{listener.getsockname()[1]}"


def due_for_a_sync(live, urls):
    alice, bob = live.enrol(), live.enrol()
    agree(alice, bob)
    change_state(alice.home, routes=(live.directory.route._replace(urls=urls),))
    live.time.advance(SYNC_SECONDS)
    return live.open(alice.home, timeout=FOR_EVER), bob


@pytest.mark.parametrize("count", [1, 40])
def test_servers_that_never_answer_share_one_wait(live, silent, count):
    alice, bob = due_for_a_sync(live, (silent,) * count)
    began = time.monotonic()
    agree(alice, bob)
    assert time.monotonic() - began < 15
    assert silent in alice.status().sync_failure


def test_a_name_server_that_never_answers_holds_up_no_key(live, monkeypatch):
    alice, bob = due_for_a_sync(live, tuple(live.urls))
    over = threading.Event()

    def look_up(*_, **__):
        over.wait()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    try:
        alice.session(bob.name)
    finally:
        over.set()
    assert "no answer in time" in alice.status().sync_failure


def test_a_server_that_never_answers_leaves_time_for_the_next(live, silent):
    """Else no command would sync, or hear of a revocation, while the first server hangs."""
    with socket.create_server(("127.0.0.1", 0)) as second:
        urls = silent, f"https://127.0.0.1:{second.getsockname()[1]}"
        with closing(Direct(live.path, *urls)) as way, pytest.raises(Unavailable):
            way.exchange(b"", 2)
        second.accept()[0].close()
