"""What an operator does to a deployment, and sees of its running node."""

import json
import socket
from contextlib import suppress

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ska.common.addresses import read_url
from ska.errors import Refused
from ska.protocol import envelope
from ska.protocol.operations import WrapKeys
from ska.server import restore
from ska.server.throwaway import probe_context
from tests.harness.commands import ska_json
from tests.harness.services import wait_for

PATIENCE = 30
POST = f"POST {envelope.PATH} HTTP/1.1\r\nhost: ska\r\n"


def operate(site, *words):
    return ska_json(*words, "--dir", site.path)


def bring_back(site, file):
    return restore.restore(site.path, file, clock=site.server_clock)


def call(device):
    """Make one call that works and leaves the chain the same but for its step."""
    caller = device._caller()
    with caller.turn(PATIENCE):
        caller.catch_up()
        caller.call(WrapKeys())


def reason(action, *arguments):
    with pytest.raises(Refused) as refusal:
        action(*arguments)
    return refusal.value.reason


def tcp(site, source="127.0.0.1"):
    return socket.create_connection(read_url(site.urls[0]), PATIENCE, (source, 0))


def tls(site, source="127.0.0.1"):
    return probe_context(site.path).wrap_socket(tcp(site, source), server_hostname="127.0.0.1")


def tls_client(site):
    context = probe_context(site.path)
    return httpx.Client(base_url=site.urls[0], verify=context, trust_env=False, timeout=PATIENCE)


def head(length):
    return f"{POST}content-length: {length}\r\n\r\n".encode()


def until_closed(connection):
    received = b""
    with suppress(ConnectionError):
        while data := connection.recv(4096):
            received += data
    return received


def monitor(site, path):
    url = f"http://{site.server.config.metrics}{path}"
    return httpx.get(url, trust_env=False, timeout=PATIENCE)


def scrape(site):
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(monitor(site, "/metrics").text)
        for sample in family.samples
    }


def wait_for_metric(site, value, *name):
    wait_for(lambda: scrape(site).get(name) == value, f"{name} to be {value}", PATIENCE)


def workers(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "spawn_main" in str(child.as_dict(["cmdline"]))]


def log_of(process):
    return [json.loads(line) for line in process.log.read_text().splitlines()]
