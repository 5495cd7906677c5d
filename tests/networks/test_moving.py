"""Moving a fleet to other URLs and to another CA, and getting past a dead node."""

import socket
import ssl
import threading
import time
from contextlib import closing

import pytest

from ska.common.addresses import free_port
from ska.device.transport import network
from ska.errors import ConfigError, SkaError, Unavailable
from ska.protocol.invite import Invite
from tests.core.support import change_state, state_of
from tests.harness import Deployment
from tests.harness.commands import refused, ska_json
from tests.harness.services import wait_for
from tests.harness.transports import Direct, Through
from tests.networks.support import answering, listening, relay, restart, serving


def test_the_old_url_is_kept_until_a_new_one_has_answered(deploy):
    site = serving(deploy).start()
    alice, [old] = site.enrol(), site.server.config.urls
    with listening(answering(200, b"<h1>Welcome</h1>")) as port:
        for wrong in (f"https://127.0.0.1:{free_port()}", f"http://127.0.0.1:{port}"):
            restart(site, urls=[wrong])
            for _ in range(3):
                alice.sync()
            assert alice.status().urls == (wrong, old)
    with listening(relay(site.port, [])) as port:
        restart(site, urls=[new := f"https://localhost:{port}"])
        alice.sync(), alice.sync()
        assert alice.status().urls == (new,)


def test_a_url_rescues_a_device_and_an_invite_that_missed_the_move(deploy):
    site = serving(deploy)
    with listening(relay(site.port, [])) as port:
        site.configure(urls=[old := f"https://localhost:{port}"])
        home, invite = site.start().enrol().home, site.invite("late")
    restart(site, urls=[new := f"http://127.0.0.1:{site.port}"])
    alice = site.open(home)
    for url in (None, "http://127.0.0.1:1"):
        with pytest.raises(Unavailable, match="cannot reach"):
            alice.sync(url=url)
    assert alice.status().urls == (old,)
    ska_json("sync", "--home", home, "--url", new)
    alice.sync()
    assert alice.status().urls == (new,)

    # A URL that the server does not list serves as well.
    ska_json("enroll", invite, "--home", site.scratch / "late", "--url", site.urls[0])
    (late := site.open(site.scratch / "late")).sync(), late.sync()
    assert late.status().urls == (new,)


def test_the_servers_ca_is_replaced(deploy):
    site = serving(deploy).start()
    alice, asleep, first = site.enrol(), site.enrol(), site.directory.route.ca
    restart(site, ca_generations=[1, 2])
    alice.sync()
    meanwhile = site.invite()
    restart(site, ca_generations=[2])
    alice.sync(), alice.sync(), site.use(meanwhile), site.enrol()
    assert [first in route.ca for route in state_of(alice.home).routes] == [False]
    with pytest.raises(Unavailable, match="wrong certificate"):
        asleep.sync()

    # What the first CA issued opens the door no more, even to one who trusts the second.
    held = state_of(asleep.home).routes
    change_state(asleep.home, routes=(site.directory.route,))
    with pytest.raises(Unavailable, match="cannot reach"):
        asleep.sync()
    change_state(asleep.home, routes=held)
    restart(site, ca_generations=[1, 2])
    asleep.sync(), alice.sync()
    assert state_of(asleep.home).routes[0].digest == site.directory.route.digest


def test_a_list_of_cas_that_would_shut_every_device_out_is_refused(deploy):
    site = serving(deploy).start()
    alice = site.enrol()
    for skipping, following in (([2], [1, 2]), ([1], [2])):
        site.nodes[0].stop()
        site.configure(ca_generations=skipping)
        with pytest.raises(ConfigError, match="ca_generations"):
            site.invite()
        assert "shut them out" in refused("serve", "--dir", site.path)
        site.configure(ca_generations=following)
        site.start()
        alice.sync()


def test_a_devices_certificate_cannot_stand_in_for_the_server(site):
    invite = site.invite()
    (file := site.file()).write_bytes(Invite.decode(invite.read_bytes()).credential.reveal())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    with (
        listening(lambda connection: context.wrap_socket(connection, True).close()) as port,
        pytest.raises(Unavailable, match=r"wrong certificate .*purpose"),
    ):
        site.use(invite, transport=None, url=f"https://127.0.0.1:{port}")


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("live"), nodes=1) as site:
        site.port = site.server.config.listen.port
        site.configure(urls=[f"http://127.0.0.1:{site.port}"])
        yield site.start()


@pytest.fixture(params=["stopped", "gone"])
def dead(request, live):
    """An address whose kernel connects and no more, or one that drops every packet."""
    address, is_gone = ("127.0.0.2", live.port), request.param == "gone"
    with socket.create_server(address, backlog=0 if is_gone else 99), socket.socket() as filler:
        if is_gone:
            filler.connect(address)
        yield address[0]


def first_answer(site, *urls):
    """How long a new transport takes. The best of several, as the machine may be busy."""
    waits = []

    def carry(request):
        while len(waits) < 20 and min(waits, default=1) >= 1:
            began = time.monotonic()
            with closing(Direct(site.path, *urls)) as way:
                answer = way.exchange(request, 60)
            waits.append(time.monotonic() - began)
        return answer

    site.enrol(transport=Through(carry))
    return min(waits)


@pytest.mark.parametrize("scheme", ["https", "http"])
def test_dead_nodes_cost_a_new_process_little(live, dead, scheme):
    urls = [f"{scheme}://{dead}:{live.port}/{each}" for each in "abc"]
    assert first_answer(live, *urls, f"{scheme}://127.0.0.1:{live.port}") < 1


def test_so_does_a_dead_address_of_a_name(live, dead, monkeypatch):
    real = socket.getaddrinfo

    def look_up(host, *rest, **more):
        hosts = (dead, "127.0.0.1") if host == "ska.test" else (host,)
        return [found for each in hosts for found in real(each, *rest, **more)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert first_answer(live, f"https://ska.test:{live.port}") < 1


def test_a_node_that_is_only_slow_is_not_sent_past(live, monkeypatch):
    """A second copy of a call could come late, and be taken for a thief's."""
    monkeypatch.setattr(network, "_SILENCE_SECONDS", 2)
    recording = []

    def slow(connection):
        if connection.recv(4, socket.MSG_PEEK) == b"GET ":
            answering(405, b"")(connection)
        else:
            wait_for(lambda: recording and len(recording[0]) > 1, "the other node to answer")
            time.sleep(2.5)
            answering(200, b"slow")(connection)

    with listening(slow) as first, listening(relay(live.port, recording)) as second:
        urls = f"http://127.0.0.1:{first}", f"http://127.0.0.1:{second}"
        with closing(Direct(live.path, *urls)) as way:
            assert way.exchange(b"request", 60) == b"slow"
    assert [pieces[0][1][:4] for pieces in recording] == [b"GET "]


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (200, "failed authentication"),
        (301, "301"),
        (403, "a proxy"),
        (404, "path"),
        (413, "larger"),
        (504, "70 seconds"),
    ],
)
def test_a_site_that_is_not_the_server_is_named_and_not_quoted(site, status, cause):
    with listening(answering(status, b"<h1>Welcome</h1>")) as port:
        url = f"http://127.0.0.1:{port}"
        with pytest.raises(SkaError, match=cause) as error:
            site.enrol(transport=None, url=url)
    assert url in str(error.value)
    assert "Welcome" not in str(error.value)


def test_an_answer_that_drips_on_a_kept_connection_ends_in_time(site):
    def drip(connection):
        connection.recv(65536)
        connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
        assert used.wait(60)
        connection.sendall(b"HTTP/1.1 200 OK\r\nx: ")
        while True:
            connection.sendall(b"x")
            time.sleep(0.05)

    used = threading.Event()
    with listening(drip) as port, closing(Direct(site.path, f"http://127.0.0.1:{port}")) as way:
        assert way.exchange(b"", 60) == b""
        threading.Timer(0.5, used.set).start()
        with pytest.raises(Unavailable, match=r"in time|timed out"):
            way.exchange(b"", 2)


def test_tls_stays_in_the_callers_thread(live, monkeypatch):
    """A thread that has used OpenSSL locks it as it ends, and so would hang a child forked then."""
    monkeypatch.setattr(network, "_SILENCE_SECONDS", 60)
    threads, write = set(), ssl.SSLSocket.send

    def noting(*arguments):
        threads.add(threading.current_thread())
        return write(*arguments)

    monkeypatch.setattr(ssl.SSLSocket, "send", noting)
    live.enrol(url=live.urls[0])
    assert threads == {threading.current_thread()}
