"""The limits, the metrics, the log and the stop, against a real `ska serve`."""

import os
import re
import select
import shutil
import signal
import socket
import sqlite3
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from ska.errors import Refused, Unavailable
from ska.protocol import envelope, messages
from ska.protocol.encoding import join
from ska.protocol.invite import Invite
from ska.protocol.messages import Header, Kind
from ska.server.http import handler
from ska.server.service import throttle
from ska.server.service.upkeep import Upkeep
from ska.server.store.rows import EventRow
from ska.server.throwaway import SERVE, ServerProcess, probe_context
from tests.fleet.support import DAY, keep_up
from tests.harness import Clock, agree
from tests.harness.commands import ska
from tests.harness.services import wait_for
from tests.harness.transports import Through, post
from tests.server.support import (
    PATIENCE,
    POST,
    call,
    head,
    log_of,
    scrape,
    tcp,
    tls,
    tls_client,
    until_closed,
    wait_for_metric,
    workers,
)

# A process of its own, as a child's peak starts from its parent's.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
OTHER_ADDRESS = "127.0.0.2"


def is_healthy(site):
    with suppress(httpx.TransportError), tls_client(site) as client:
        return client.get("/health").is_success
    return False


def readable(connections):
    poller = select.poll()
    for connection in connections:
        poller.register(connection, select.POLLIN)
    return len(poller.poll(0))


@pytest.mark.parametrize("kind", ["embedded-sqlite", "embedded-postgres"])
def test_metrics_add_up_over_workers_and_outlive_one(metered, kind):
    site = metered(kind, workers=2)
    with site.nodes[0] as process:
        wait_for_metric(site, 2, "ska_workers")
        for number in range(20):
            site.enrol(f"d{number}")
        site.invite("waiting")
        site.server.revoke("d0")
        wait_for_metric(site, 20, "ska_requests_total", "enrol", "ok")
        killed = workers(process)[0]
        killed.kill()
        wait_for(lambda: len(set(workers(process)) - {killed}) == 2, "a new worker")
        call(site.enrol("last"))
        wait_for_metric(site, 21, "ska_requests_total", "enrol", "ok")
        wait_for_metric(site, 1, "ska_connections")
        found = scrape(site)
        site.lose_store()
        assert scrape(site)["ska_store_up",] == 0
    assert found["ska_request_seconds_bucket", "+Inf", "enrol"] == 21
    assert found["ska_request_seconds_sum", "enrol"] > 0
    statuses = ("active", "invited", "revoked", "suspended")
    assert [found["ska_devices", status] for status in statuses] == [20, 1, 1, 0]
    assert (found["ska_store_up",], found["ska_links",], found["ska_audit_rows",]) == (1, 20, 45)


def test_taken_metrics_port_is_named(metered):
    site = metered()
    with socket.create_server(site.server.config.metrics), pytest.raises(Unavailable) as error:
        site.nodes[0].start()
    assert "with --metrics" in str(error.value)


def test_oversized_requests_are_refused_before_they_are_read(deploy):
    site = deploy(nodes=1)
    chunked = f"{POST}transfer-encoding: chunked\r\n\r\n".encode()
    long_head = b"GET /health HTTP/1.1\r\nhost: ska\r\nx: " + b"x" * 16_384
    with site.nodes[0]:
        for request, status in ((head(10**12), b"413"), (chunked, b"411"), (long_head, b"431")):
            with tls(site) as connection:
                connection.sendall(request)
                assert until_closed(connection).split()[1] == status


def test_slow_clients_are_cut_off_and_hold_up_nobody(deploy):
    site = deploy(client_timeout=2, nodes=1)
    with site.nodes[0], ExitStack() as stack:
        no_handshake = stack.enter_context(tcp(site))
        silent, half_head, idle, *half_bodies = (stack.enter_context(tls(site)) for _ in range(13))
        half_head.sendall(head(100)[:20])
        idle.sendall(b"GET /health HTTP/1.1\r\nhost: ska\r\n\r\n")
        for connection in half_bodies:
            connection.sendall(head(100) + bytes(50))
        call(site.enrol("alice"))
        assert all(until_closed(each).startswith(b"HTTP/1.1 408") for each in half_bodies)
        assert until_closed(idle).startswith(b"HTTP/1.1 200")
        assert until_closed(silent) == until_closed(half_head) == until_closed(no_handshake) == b""


def test_surplus_connections_are_taken_from_the_address_with_most(metered):
    site = metered(max_connections=8)
    with site.nodes[0] as process, ExitStack() as stack:
        call(alice := site.enrol("alice"))
        crowd = [stack.enter_context(tcp(site, OTHER_ADDRESS)) for _ in range(50)]
        wait_for(lambda: scrape(site)["ska_connections_dropped_total",] >= 43, "the surplus to go")
        assert readable(crowd) >= 43
        agree(alice, site.enrol("bob"))
    warnings = [line for line in log_of(process) if line["message"] == "too many connections"]
    assert {line["client"] for line in warnings} == {OTHER_ADDRESS}


def test_low_limit_on_open_files_is_raised_or_heeded(deploy):
    site = deploy(nodes=1)
    limited = ["sh", "-c", 'ulimit -Sn 64 && ulimit -Hn 400 && exec "$@"', "sh", *SERVE]
    process = ServerProcess(site.path, site.urls[0], "--workers", "1", command=limited)
    with process, ExitStack() as stack:
        assert workers(process)[0].rlimit(psutil.RLIMIT_NOFILE) == (400, 400)
        crowd = [stack.enter_context(tcp(site, OTHER_ADDRESS)) for _ in range(600)]
        wait_for(lambda: readable(crowd) >= 600 - 136, "the surplus to go", PATIENCE)
        wait_for(lambda: is_healthy(site), "the worker to accept again", PATIENCE)
        call(site.enrol("alice"))
    assert log_of(process)[0]["max_connections"] == 136


def test_noisy_device_is_refused_and_others_are_served(deploy):
    site = deploy(nodes=1, max_call_rate=10)
    with site.nodes[0], tls_client(site) as client:
        noisy, quiet, statuses = site.enrol("noisy"), site.enrol("quiet"), []

        def impatient(request):
            while (answer := client.post(envelope.PATH, content=request)).status_code != 200:
                statuses.append(answer.status_code)
            return answer.content

        hasty = site.open(noisy.home, transport=Through(impatient))
        wait_for(lambda: call(hasty) or statuses, "the noisy device's refusal")
        assert set(statuses) == {429}
        call(quiet)
        # A real device waits its turn and loses nothing.
        call(noisy)


def test_throttle_allows_a_burst_and_then_the_rate():
    clock = Clock(SimpleNamespace(monotonic=lambda: 0))
    limit = throttle.Throttle(8, clock)

    def admitted(device):
        for count in range(1000):
            try:
                limit.admit(device, 1)
            except throttle.Busy:
                return count
        return None

    assert (admitted(b"noisy"), admitted(b"noisy"), admitted(b"quiet")) == (33, 0, 33)
    clock.advance(1)
    limit.forget_idle()
    assert admitted(b"noisy") == 8


def test_full_queue_refuses_only_the_address_that_filled_it(deploy, postgres):
    site, surplus = deploy("embedded-postgres", nodes=1), 20
    with site.nodes[0], ExitStack() as stack, ThreadPoolExecutor() as pool:
        alice = site.enrol("alice")
        crowd = [
            stack.enter_context(tls(site, OTHER_ADDRESS)) for _ in range(handler.CROWDED + surplus)
        ]
        with postgres.frozen():
            for connection in crowd:
                request = join(os.urandom(16), bytes(64))
                connection.sendall(head(len(request)) + request)
            log = site.nodes[0].log
            wait_for(lambda: log.read_text().count('"busy"') == surplus, "the refusals")
            served = pool.submit(call, alice)
        served.result()
        statuses = sorted(until_closed(each).split()[1] for each in crowd)
    assert statuses == [b"403"] * handler.CROWDED + [b"429"] * surplus


def test_links_are_limited_for_each_device(deploy):
    site = deploy(max_links=2)
    alice, bob, *_ = map(site.enrol, ("alice", "bob", "carol", "dave"))
    key = alice.session("bob")
    alice.session("dave")
    with pytest.raises(Unavailable, match="max_links"):
        alice.session("carol")
    agree(bob, alice)
    bob.collect("alice", key.id)
    alice.session("carol")
    keep_up(site, 5 * DAY, step=DAY)
    assert site.query("SELECT COUNT(*) FROM links") == [(0,)]


@pytest.mark.parametrize("kind", ["embedded-sqlite", "embedded-postgres"])
def test_audit_log_keeps_its_latest_rows_whatever_their_ids(deploy, kind):
    site = deploy(kind, max_audit_rows=100)
    with site.directory.store.writing() as records:
        for number in range(300):
            records.audit.add(number, "test", "")
    site.execute("DELETE FROM audit WHERE at >= 150 AND at < 299 AND event = 'test'")
    Upkeep(site.directory).run()
    assert [event.at for event in site.server.audit()] == [*range(51, 150), 299]


def test_rush_of_costly_enrolments_takes_the_memory_of_one_and_stalls_nothing(deploy):
    site, cost_kib, count = deploy(nodes=1), 64 * 1024, 8

    def peak_kib():
        status = Path(f"/proc/{worker.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    with site.nodes[0] as process, ThreadPoolExecutor(count) as pool, tls_client(site) as client:
        call(alice := site.enrol("alice"))
        [worker] = workers(process)
        file = site.path / "ska.toml"
        light = "passes = 1\nmemory_kib = 64\n"
        file.write_text(file.read_text().replace(light, f"passes = 3\nmemory_kib = {cost_kib}\n"))
        site.configure()
        invites, before = [site.invite(f"d{number}") for number in range(count)], peak_kib()
        rush = [pool.submit(site.use, invite) for invite in invites]
        while not all(each.done() for each in rush):
            call(alice)
            client.get("/health").raise_for_status()
            time.sleep(0.01)
        assert len({each.result().name for each in rush}) == count
        assert 0.8 * cost_kib < peak_kib() - before < 1.5 * cost_kib
    # Behind the rush in one queue, hardly a call would be answered between two enrolments.
    order = "".join(line.get("operation", " ")[0] for line in log_of(process))
    assert order.partition("e")[2].count("we") >= count // 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stop_answers_what_is_under_way(deploy, number):
    site = deploy(nodes=1)

    def across_the_stop(request):
        with tls(site) as connection:
            connection.sendall(head(len(request))[:-2] + b"expect: 100-continue\r\n\r\n")
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
            # A terminal's Ctrl-C reaches the whole group.
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            assert until_closed(idle) == b""
            time.sleep(0.5)
            connection.sendall(request)
            return until_closed(connection).partition(b"\r\n\r\n")[2]

    with site.nodes[0] as process, tls(site) as idle:
        [worker] = workers(process)
        assert site.enrol("alice", transport=Through(across_the_stop)).name == "alice"
        assert process.stop() == 0
    assert not worker.is_running()
    # How many files may be open differs between machines.
    log = [line for line in log_of(process) if not re.search("ulimit|^audit$", line["message"])]
    assert [line["message"] for line in log] == ["starting", "request", "stopped"]
    assert log[1].items() >= {"device": "alice", "operation": "enrol", "status": 200}.items()


@pytest.mark.parametrize("secret", ["invite", "chain"])
def test_a_spent_secret_does_not_use_up_its_devices_rate(deploy, secret):
    site = deploy(max_call_rate=20)
    alice = site.use(invite := site.invite("alice"))
    copy = shutil.copytree(alice.home, site.file())
    site.time.advance(60)
    if secret == "chain":
        alice.rekey()
    site.time.advance(60)
    thief = partial(site.use, invite) if secret == "invite" else partial(call, site.open(copy))

    def is_held_back():
        try:
            thief()
        except Refused:
            return False
        except throttle.Busy:
            return True

    wait_for(is_held_back, "the spent secret to meet its limit")
    call(alice)


def test_a_spent_invite_with_a_huge_counter_holds_up_nobody(deploy):
    site = deploy(max_call_rate=10)
    alice = site.use(invite := site.invite("alice"))
    spent, held_back = Invite.decode(invite.read_bytes()), 0
    key = messages.invite_mac_key(spent.secret)
    for kind in (Kind.ENROL, Kind.CALL, Kind.REKEY) * 50:
        message = messages.create(key, Header(kind, spent.terms.device_id, 2**62), b"")
        for door in (spent.sealed_pass, spent.terms.device_id):
            letter = envelope.Letter(b"", message)
            try:
                site.wire.deliver(
                    envelope.create_request(door, envelope.door_key(key), letter, os.urandom)
                )
            except throttle.Busy:
                held_back += 1
    assert held_back
    call(alice)


def test_idle_connections_on_any_port_take_no_threads_and_are_closed(metered):
    site = metered(client_timeout=2, max_connections=64)
    with site.nodes[0] as process, ExitStack() as stack:
        family = [psutil.Process(process.pid), *workers(process)]
        threads = sum(each.num_threads() for each in family)
        crowd = [
            stack.enter_context(socket.create_connection(address, PATIENCE, (OTHER_ADDRESS, 0)))
            for address in (site.server.config.metrics, site.server.config.listen) * 200
        ]
        wait_for(lambda: readable(crowd) >= 400 - 2 * 64, "the surplus to go")
        assert sum(each.num_threads() for each in family) <= threads + 2
        wait_for_metric(site, 1, "ska_workers")
        assert is_healthy(site)
        assert all(until_closed(each) == b"" for each in crowd[::2])


def test_failed_handshakes_are_logged_with_their_cause_and_counted(metered, deploy):
    site, other = metered(), deploy()
    anonymous = ssl.create_default_context(cafile=site.path / "ca.pem")
    foreign = ssl.create_default_context(cafile=site.path / "ca.pem")
    foreign.load_cert_chain(other.path / "probe.pem")
    old = probe_context(site.path)
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    with site.nodes[0] as process:
        for context in (anonymous, foreign, old, probe_context(other.path)):
            with (
                suppress(OSError),
                context.wrap_socket(tcp(site), server_hostname="127.0.0.1") as it,
            ):
                assert not it.recv(1)
        for _ in range(50):
            with tcp(site) as connection:
                connection.sendall(b"GET /hunter2 HTTP/1.1\r\n\r\n")
                until_closed(connection)
        wait_for_metric(site, 54, "ska_handshakes_failed_total")
    lines = [line for line in log_of(process) if line["message"] == "a TLS handshake failed"]
    assert {line["client"] for line in lines} == {"127.0.0.1"}
    assert {line["cause"] for line in lines} == {
        "peer did not return a certificate",
        "unable to get local issuer certificate",
        "unsupported protocol",
        "tlsv1 alert unknown ca",
        "http request",
    }
    assert len(lines) < 54
    assert "hunter2" not in process.log.read_text()


def test_a_client_that_gave_up_in_the_queue_gets_no_handshake(metered):
    site, hello = metered().start(), ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        probe_context(site.path).wrap_bio(ssl.MemoryBIO(), hello).do_handshake()
    [worker] = workers(site.nodes[0])
    worker.suspend()
    wait_for(lambda: worker.status() == psutil.STATUS_STOPPED, "the worker to stop")
    with tcp(site) as connection:
        connection.sendall(hello.read())
        connection.shutdown(socket.SHUT_WR)
        worker.resume()
        assert until_closed(connection) == b""


def test_exchanges_that_wait_for_a_reader_of_the_store_hold_up_no_call(deploy):
    site, sent = deploy(nodes=1).start(), []
    alice = site.enrol("alice")
    for _ in range(4):
        site.enrol(transport=Through(lambda request: sent.append(request) or post(site, request)))
    with ThreadPoolExecutor(4) as pool:
        with closing(sqlite3.connect(site.path / "store/store.sqlite")) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM devices").fetchall()
            call(alice)
            repeats = [pool.submit(post, site, request) for request in sent]
            time.sleep(0.5)
            call(alice)
            assert not any(each.done() for each in repeats)
        assert all(each.result() for each in repeats)


@pytest.mark.parametrize("words", [("audit",), ("backup", "-o", "-")])
def test_a_long_audit_log_is_not_held_in_memory(plain, words):
    def peak_mib():
        done = ska(*words, "--dir", plain.path, prefix=[sys.executable, "-c", PEAK], text=False)
        return int(done.stdout) / 1024

    empty = peak_mib()
    with plain.directory.store.writing() as records:
        records.audit.rows.add(*(EventRow(0, at, "test", "", "x" * 500) for at in range(80_000)))
    assert peak_mib() - empty < 35


def test_a_program_of_version_1_is_told_to_update(deploy):
    site = deploy(nodes=1).start()
    with tls_client(site) as client:
        assert client.post("/v1/messages", content=bytes(2000)).status_code == 404
