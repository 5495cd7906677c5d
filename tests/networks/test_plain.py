"""Plain HTTP, and what a client with no certificate can and cannot get."""

import asyncio
import os
import socket
from itertools import groupby

import httpx
import pytest

from ska.common import listener
from ska.common.addresses import free_port
from ska.protocol import envelope
from ska.protocol.scheme import Terms
from ska.server.directory import CREDENTIAL
from ska.server.http.entrance import Entrance
from ska.server.http.handler import Handler
from ska.server.http.metrics import Tally
from ska.server.http.watches import Watches
from ska.server.throwaway import ServerProcess, probe_context
from tests.core.support import state_of
from tests.harness.commands import ska_json
from tests.networks.support import listening, relay, serving, use_everything


def test_a_fleet_works_with_no_tls(deploy):
    use_everything(serving(deploy, "http").start())


def test_p19_an_enrolment_takes_two_round_trips_and_shows_no_name(tmp_path):
    port, recording, server = free_port(), [], tmp_path / "server"
    with listening(relay(port, recording)) as public:
        url = f"http://127.0.0.1:{public}/some/prefix"
        ska_json("init", "--dir", server, "--url", url, "--listen", f"127.0.0.1:{port}")
        ska_json("invite", "alice-device", "--dir", server, "-o", tmp_path / "invite")
        with ServerProcess(server, f"https://127.0.0.1:{port}", "--workers", "1"):
            ska_json("enroll", tmp_path / "invite", "--home", tmp_path / "home")
    # TCP's handshake is the other.
    [pieces] = recording
    assert [outward for outward, _ in groupby(pieces, lambda piece: piece[0])] == [True, False]
    seen, own = b"".join(data for _, data in pieces), state_of(tmp_path / "home")
    assert seen.startswith(b"POST /some/prefix/v2/messages HTTP/1.1")
    assert not any(
        each in seen
        for each in (b"alice-device", own.fingerprint, Terms.decode(own.terms).device_id)
    )


def ask(site, *requests, scheme="http"):
    """Return the status of each request to a new worker, which runs in this process."""

    async def run():
        directory, sock = site.directory, socket.create_server(("127.0.0.1", 0))
        (site.path / CREDENTIAL).write_bytes(directory.cas[0].credential("s", ["s"]).reveal())
        tls = listener.server_context(directory.route.ca.decode(), site.path / CREDENTIAL)
        entrance, url = Entrance(directory.config), f"{scheme}://127.0.0.1:{sock.getsockname()[1]}"
        handler = Handler(directory, site.service, Tally(None), Watches(directory, 0), entrance)
        async with (
            listener.Listener(sock, handler, tls, limit=9, idle=60, grace=0, meet=entrance.meet),
            httpx.AsyncClient(base_url=url, verify=probe_context(site.path), timeout=60) as client,
        ):
            answers = [await client.request(*each[:2], content=each[2]) for each in requests]
        return [answer.status_code for answer in answers]

    return asyncio.run(run())


def test_p19_without_mutual_tls_only_a_valid_pass_reads_the_store(deploy, monkeypatch):
    site = deploy(urls=["http://127.0.0.1:1"])
    alice = site.enrol("alice")
    alice.sync()
    own, good = state_of(alice.home), site.wire.recording[-1][0]
    letter, key = site.service.door.open(good).letter, envelope.door_key(own.chain.mac_key)
    bare = envelope.create_request(Terms.decode(own.terms).device_id, key, letter, os.urandom)
    reads, reading = [], site.directory.store.database.reading
    monkeypatch.setattr(
        site.directory.store.database, "reading", lambda: reads.append(1) or reading()
    )

    def post(*bodies):
        return [("POST", envelope.PATH, body) for body in bodies]

    strangers = post(bare, b"", b"x", os.urandom(300), good[:4] + bytes(300))
    others = [("GET", "/health", None), ("GET", "/metrics", None), ("GET", envelope.PATH, None)]
    assert ask(site, *strangers, *others) == [403] * 5 + [404, 404, 405]
    assert not reads

    # The same, once the worker knows the limit.
    assert ask(site, *post(good)) == [200]
    honest = len(reads)
    assert ask(site, *post(good), *strangers) == [200] + [403] * 5
    assert len(reads) == 2 * honest
    assert ask(site, *post(bare), others[0], scheme="https") == [200, 200]


def test_a_pass_lifts_no_limit(deploy, monkeypatch):
    site = deploy(urls=["http://127.0.0.1:1"])
    site.enrol("alice")
    monkeypatch.setattr(Handler, "_read_limit", lambda _: 1000)
    assert ask(site, ("POST", envelope.PATH, site.wire.recording[0][0])) == [413]


def test_by_default_the_port_takes_no_plain_http(site):
    with pytest.raises(httpx.TransportError):
        ask(site, ("GET", envelope.PATH, None))
    assert ask(site, ("GET", envelope.PATH, None), scheme="https") == [405]
