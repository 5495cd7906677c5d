"""P3, P8 and P9 through a relay that ends TLS with valid certificates, on loopback."""

import itertools
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from ska.common.addresses import free_port
from ska.device import invites
from ska.errors import AuthenticationFailed
from ska.protocol.envelope import PATH
from ska.server import directory
from ska.server.throwaway import ServerProcess, probe_context
from tests.core.support import Material, flipped, opened, state_of
from tests.harness import Deployment, agree


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.rfile.read(int(self.headers["content-length"]))
        if outcome := self.server.site.meddle(request):
            self.send_response(outcome[0])
            self.send_header("content-length", len(outcome[1]))
            self.end_headers()
            self.wfile.write(outcome[1])

    def log_message(self, *_):
        pass


class Relayed(Deployment):
    def forward(self, request):
        response = self.upstream.post(PATH, content=request)
        self.recording += [request, response.content]
        return response.status_code, response.content


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    behind = f"127.0.0.1:{free_port()}"
    with (
        Relayed(tmp_path_factory.mktemp("relay"), nodes=1) as site,
        ThreadingHTTPServer(site.server.config.listen, Handler) as listener,
        ServerProcess(site.path, f"https://{behind}", "--listen", behind) as process,
        httpx.Client(
            base_url=process.url, verify=probe_context(site.path), trust_env=False
        ) as upstream,
    ):
        credential = directory.open_ca(site.path).credential("relay", ["127.0.0.1"])
        (site.scratch / "relay.pem").write_bytes(credential.reveal())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(site.scratch / "relay.pem")
        listener.socket = context.wrap_socket(listener.socket, server_side=True)
        listener.site = site
        site.upstream, site.log = upstream, process.log
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield site
        listener.shutdown()


@pytest.fixture(autouse=True)
def _faithful(relay):
    relay.recording, relay.meddle = [], relay.forward


def story(site, prefix, attempt=lambda action: action()):
    """Send every kind of message once, and return each secret involved."""
    material, devices, secrets = Material(), [], []
    for name in (f"{prefix}-a", f"{prefix}-b"):
        invite = site.invite(name)
        home = invite.with_suffix(".home")
        devices.append(attempt(lambda i=invite, h=home: site.use(i, h, observer=material)))
        secrets.append(invites.read(invite).secret)
    alice, bob = devices
    key = attempt(lambda: alice.session(bob.name))
    assert attempt(lambda: bob.collect(alice.name, key.id)).reveal() == key.reveal()
    attempt(alice.rekey)
    attempt(bob.sync)
    secrets += [key, site.agree_with_server(alice)]
    for device in devices:
        secrets += state_of(device.home).chain[1:]
    kinds = ("private key", "share", "combined secret", "derived key", "root key")
    return devices, [s.reveal() for s in secrets] + [s for k in kinds for s in material.seen[k]]


MESSAGES = 12


def test_p3_p10_neither_the_relay_nor_the_log_sees_a_secret(relay):
    _, secrets = story(relay, "quiet")
    assert len(relay.recording) == 2 * MESSAGES
    wire, log = b"".join(relay.recording), relay.log.read_text()
    assert "quiet-a" in log
    for secret in secrets:
        assert secret not in wire
        assert secret.hex() not in log
        assert repr(secret)[2:-1] not in log
    assert b"quiet-" not in wire


def test_p3_p8_any_change_to_a_request_gets_the_one_refusal(relay):
    refusals = set()

    def meddle(request):
        positions = (0, 3, 4, 5, 28, 29, 70, len(request) // 2, -33, -1)
        refusals.update(relay.forward(flipped(request, at)) for at in positions)
        refusals.update(relay.forward(cut) for cut in (b"", request[:40], request[:-1]))
        return relay.forward(request)

    relay.meddle = meddle
    story(relay, "requests")
    assert refusals == {(403, b"refused\n")}


@pytest.mark.parametrize("position", [4, 28, 40, -40, -1])
def test_p3_any_change_to_an_answer_is_refused_and_costs_nothing(relay, position):
    def altering(request):
        status, answer = relay.forward(request)
        return status, flipped(answer, position)

    def attempt(action):
        relay.meddle = altering
        with pytest.raises(AuthenticationFailed):
            action()
        relay.meddle = relay.forward
        return action()

    story(relay, f"answers{position}", attempt)


@pytest.mark.parametrize("fault", ["lose-request", "lose-answer", "repeat", "delay"])
@pytest.mark.parametrize("target", range(MESSAGES))
def test_p9_each_message_in_turn_may_be_lost_repeated_or_delayed(relay, fault, target):
    count, held = itertools.count(), []

    def meddle(request):
        if next(count) != target:
            return relay.forward(request)
        held.append(request)
        if fault == "repeat":
            first = relay.forward(request)
            again = relay.forward(request)
            assert opened(relay, request, again[1]) == opened(relay, request, first[1])
            return first
        if fault == "lose-answer":
            relay.forward(request)
        return None

    relay.meddle = meddle
    devices, _ = story(relay, f"{fault}{target}")
    [request] = held
    if fault == "delay":
        relay.forward(request)
    agree(*devices)
    agree(*reversed(devices))
