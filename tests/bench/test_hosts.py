"""A serving side and a measuring side, in two network namespaces."""

import json
import os
import subprocess

import psutil
import pytest

from bench import remote
from bench.errors import BenchError
from bench.net import Conditions, NetworkPath
from tests.bench.support import BENCH, bench, cells, require_emulation, wait_until
from tests.bench.test_study import MINE

RTT_MS = 50


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    require_emulation()
    folder, scratch = tmp_path_factory.mktemp("serving"), tmp_path_factory.mktemp("scratch")
    with NetworkPath() as path:
        path.apply(Conditions(rtt_ms=RTT_MS))
        with path.server.entered():
            process = subprocess.Popen(
                [*BENCH, "run", "--serve", f"{path.server_address}:7000", "--listen", "0.0.0.0"],
                cwd=folder,
                env=os.environ | {"TMPDIR": str(scratch)},
                stderr=subprocess.PIPE,
            )
        with process:
            try:
                assert b"Serving" in process.stderr.readline()
                yield path, folder / "bench.ticket"
                wait_until(lambda: not psutil.Process(process.pid).children())
            finally:
                process.terminate()
    assert not list(scratch.iterdir())


def test_serving_side_builds_each_replicates_server_and_reports_its_cpu(serving, tmp_path):
    path, ticket = serving
    (tmp_path / "bench.toml").write_text(MINE)
    flags = "--scheme", "mine", "--runs", 2, "--ticket", ticket, "-o", "out.json"
    with path.client.entered():
        bench("stages", *flags, cwd=tmp_path)
    (cell,) = cells(tmp_path / "out.json")
    assert (cell["server_host"], cell["failures"]) == (path.server_address, 0)
    assert cell["replicates"]["samples_ms"] == [1, 1]
    assert min(cell["samples_ms"]) > 3 * RTT_MS
    assert min(cell["series"]["server_cpu_ms"] + cell["series"]["server_unwrap_ms"]) > 0
    assert ticket.stat().st_mode & 0o077 == 0


def test_crowd_enrols_at_the_serving_side(serving, tmp_path):
    path, ticket = serving
    flags = "-n", 3, "--runs", 1, "--scheme", "hybrid", "--ticket", ticket, "-o", "out.json"
    with path.client.entered():
        bench("multiuser", *flags, cwd=tmp_path)
    (cell,) = cells(tmp_path / "out.json")
    assert (len(cell["samples_ms"]), cell["workers"]) == (3, cell["server_cores"])
    assert cell["series"]["server_cpu_ms"][0] > 0


def test_serving_side_says_why_it_cannot_serve(serving, tmp_path):
    path, ticket = serving
    with path.client.entered():
        done = bench("run", "--ticket", ticket, "--vault", "cosmian", cwd=tmp_path, code=1)
    assert "Start it with --kms" in done.stderr


def test_only_the_tickets_key_is_served(serving, tmp_path):
    path, ticket = serving
    other = remote._credential(tmp_path / "other", path.server_address, 7000)
    with path.client.entered():
        with pytest.raises(BenchError, match="Copy it again"), remote.connect(tmp_path / "other"):
            pass
        # This one trusts the server, but has another key.
        fields = json.loads(ticket.read_text())
        fields["credential"] = other + fields["credential"].partition("-----BEGIN PRIV")[0]
        (tmp_path / "mixed").write_text(json.dumps(fields))
        with pytest.raises(BenchError), remote.connect(tmp_path / "mixed"):
            pass
        with remote.connect(ticket) as far:
            assert far.machine["cores"] >= 1
