"""Targets in the agent."""

import asyncio
import json
import os
from functools import partial
from unittest import mock

from aiohttp import web
from aiohttp.http import HttpProcessingError, HttpRequestParser

from ska.agent import config
from ska.agent.consumers import etsi, skip
from ska.agent.consumers.credentials import Consumers
from ska.agent.consumers.keys import Keys
from ska.agent.folder import REPORT, Folder
from ska.agent.metrics import Metrics
from ska.agent.outputs import closing, refresh, report, wg
from ska.agent.outputs.output import Output
from ska.agent.outputs.settings import WireGuard
from ska.device.home.folder import Home
from ska.errors import InputError
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import MAC_BYTES, mac
from ska.protocol.tree import Link
from tests.fuzz.lab import Case, Snapshot, away

_SETTINGS = """\
format = 1
listen = "127.0.0.1:8014"
hosts = ["a.example", "::1"]
metrics = "[::1]:9464"
rekey_every = "30d"
[wireguard.wg0]
port = 51900
period = "2m"
max_age = 180
[wireguard.wg0.peers]
bob = "{}"
[wireguard.wg0.peers."carol.lab"]
public_key = "{}"
address = "lab.example:51901"
[wireguard.wg1]
port = 51901
peers = "all"
except = []
[strongswan.site]
peer = "bob"
socket = "vici"
[file.one]
peer = "bob"
address = "[::1]:9"
path = "one.key"
run = ["./told", "x"]
"""


def _key_pair():
    return kem.find(kem.X25519).generate(os.urandom)


def _public_key():
    return wg.spell(_key_pair()[1])


def settings(lab):
    seed = _SETTINGS.format(_public_key(), _public_key()).encode()
    return {config.FILE: Case(lambda data: config.load(lab.write("file", data), "alice"), [seed])}


def files(lab):
    home = str(lab.scratch)
    folder = Folder(home)
    consumers = Consumers(folder, "alice")
    consumers.add("router", str(lab.scratch / "router"))
    row = report.Row("wireguard", "wg0", "bob", _public_key(), 120, 1.8e9, False, True, "")
    report.save(
        folder,
        report.Report(
            [WireGuard("wg0", 1, refresh.Timing(1, 2), ())],
            [row, row._replace(installed_at=None)],
            stopped=False,
        ),
    )
    snapshot = Snapshot(folder.path)
    for kind in Output.__subclasses__():
        lab.patch(kind, "close", lambda _: None)

    def tunnels():
        json.dumps(report.describe(home), allow_nan=False)
        report.load(folder)
        left = closing.left_open(folder)[0]
        closing.close(folder, list(map(closing.output_for, left.outputs)), left.rows)

    def revoke():
        problems = [each.problem for each in consumers.listing() if each.name == "router"]
        consumers.revoke("router")
        if any(problems):
            raise InputError(*problems)

    def read(name, use, data):
        # A second consumer gives the listing something to sort.
        snapshot.restore({name: data, "other.consumer": snapshot.files[listed]})
        use()

    def case(name, use):
        return Case(partial(read, name, use), [snapshot.files[name]])

    [listed] = (name for name in snapshot.files if name.endswith(".consumer"))
    return {
        "tunnels": case(REPORT, tunnels),
        "authority": case("authority.json", partial(consumers.server_context, ["localhost"])),
        "consumer": case(listed, revoke),
    }


def requests(lab):
    alice, bob = lab.pair
    first, key_id = (key.id for key in bob.sessions("alice", 2))
    alice.collect("bob", first)
    alice.session("bob")
    snapshot = Snapshot(Home(alice.home).state)
    keys = Keys(lab.open(alice.home), Metrics())
    loop = lab.enter_context(asyncio.Runner()).get_loop()
    connection = mock.Mock()
    lab.answer = away

    def read(api, line, body):
        head = b"%s HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (line, len(body))
        connection.reset_mock()
        try:
            [(message, payload)] = HttpRequestParser(connection, loop, 1 << 20).feed_data(
                head + body
            )[0]
        except HttpProcessingError, ValueError:
            raise InputError("aiohttp refuses this, and the agent never sees it") from None
        request = web.BaseRequest(message, payload, connection, None, None, loop)
        payload.feed_eof()
        snapshot.restore()
        json.dumps(loop.run_until_complete(api.answer(request, keys)))

    def get(api, *targets):
        return Case(lambda data: read(api, b"GET " + data, b""), [t.encode() for t in targets])

    def post(path, body):
        return Case(
            partial(read, etsi, f"POST {bobs}/{path}".encode()), [json.dumps(body).encode()]
        )

    bobs, peer = "/api/v1/keys/bob", "remoteSystemID=bob"
    return {
        "etsi": get(
            etsi,
            f"{bobs}/status",
            f"{bobs}/enc_keys?number=2&size=128",
            f"{bobs}/dec_keys?key_ID={key_id}",
        ),
        "enc_keys": post("enc_keys", {"number": 2, "size": 128, "extension_mandatory": []}),
        "dec_keys": post("dec_keys", {"key_IDs": [{"key_ID": key_id}]}),
        "skip": get(
            skip,
            "/capabilities",
            f"/key?{peer}&size=128",
            f"/key/{key_id}?{peer}",
            "/entropy?minentropy=9",
        ),
    }


def datagrams(lab):
    """An input is a series of messages, each under the peer's MAC."""
    pairs = sorted((_key_pair() for _ in range(2)), key=lambda pair: pair[1])
    parties = [refresh.Party(name, pair[1]) for name, pair in zip("ab", pairs, strict=True)]
    link = Link.plant(1, 0, 1, Secret(bytes(32)))
    [key] = link.issue("peer", 1, refresh.SESSION_KEY_BYTES, bytes)[1]
    size = refresh.DATAGRAM_BYTES - refresh.HEADER_BYTES - MAC_BYTES

    def begin(at):
        # Nonces that repeat from one input to the next let an input echo them.
        counter = iter(range(1, 1 << 32))
        own, peer, timing = parties[at], parties[1 - at], refresh.Timing(8, 12)
        return refresh.begin(
            own, pairs[at][0], peer, timing, lambda n: next(counter).to_bytes(n), 0
        )

    def deliver(end, datagram, now):
        action = end.receive(datagram, now)
        return (
            end.finish(key, now) if isinstance(action, refresh.Issue | refresh.Collect) else action
        )

    def read(at, data):
        end = begin(at)
        for now, start in enumerate(range(0, len(data), size)):
            signed = end.header + data[start : start + size]
            deliver(end, signed + mac(end._gate, signed), now)
            end.tick(now)
        if end.keyed_at is None:
            raise InputError("no key was agreed")

    ends, heard = [begin(0), begin(1)], [[], []]
    sent, at = ends[0].tick(0), 1
    first = sent.datagram
    while sent:
        heard[at].append(sent.datagram[refresh.HEADER_BYTES : -MAC_BYTES])
        sent, at = deliver(ends[at], sent.datagram, 0), 1 - at
    return {
        "issuer": Case(partial(read, 0), [b"".join(heard[0])]),
        "collector": Case(partial(read, 1), [b"".join(heard[1])]),
        "datagram": Case(lambda data: ends[1].receive(data, 0), [first]),
    }


def interfaces(lab):
    """What `wg show INTERFACE dump` prints."""
    printed = []
    lab.patch(wg, "_wg", lambda *_: printed[0])

    def read(data):
        printed[:] = [data.decode(errors="replace")]
        wg.read("wg0")

    key = _public_key()
    peer = key, "(none)", "192.0.2.1:51820", "10.0.0.0/8,::/0", "1800000000", "0", "0", "off"
    dump = "".join("\t".join(line) + "\n" for line in [(key, key, "51820", "0xca6c"), peer])
    return {"dump": Case(read, [dump.encode()])}
