"""The SKA experiments, run as a user runs them."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from bench import cli
from bench.agreement import columns, multiuser, stages
from bench.errors import INTERRUPTED
from bench.results import Cell, Results
from ska.device import Device
from ska.errors import Unavailable
from ska.server.throwaway import throwaway
from tests.bench.support import (
    BENCH,
    bench,
    cells,
    ended,
    network_state,
    require_emulation,
    wait_until,
)
from tests.harness.services import Cosmian

HYBRID = "--scheme", "hybrid"
ONCE = "--replicates", "1"


def measure(folder, *arguments, replicates=1):
    """Run an experiment, and render its report too."""
    done = bench(*arguments, "--replicates", replicates, "--json", "-o", "out.json", cwd=folder)
    printed = json.loads(done.stdout)
    assert printed == json.loads((folder / "out.json").read_text())
    assert printed["status"] == "complete"
    assert cli.main(["report", str(folder / "out.json")]) == 0
    return printed["results"]


def test_run_keeps_the_library_call_and_the_process_apart(tmp_path):
    found = {(c["mode"], c["scheme"]): c for c in measure(tmp_path, "run", "--runs", 2)}
    schemes = "classic", "quantum", "hybrid"
    assert list(found) == [(mode, s) for mode in ("library", "process") for s in schemes]
    for (mode, _), cell in found.items():
        series = cell["series"]
        assert (len(cell["samples_ms"]), cell["failures"]) == (2, 0)
        assert min(series["server_cpu_ms"] + series["client_cpu_ms"]) > 0
        if mode == "library":
            assert series["connections"] == [1, 1]
        else:
            assert all(5 < mib < 200 for mib in series["peak_rss_mib"])
            for gnu, ours in zip(series["gnu_elapsed_ms"], cell["samples_ms"], strict=True):
                assert 0 < gnu <= ours
    sent = {s: found["library", s]["series"]["tcp_sent_bytes"][0] for s in schemes}
    # Four ML-KEM ciphertexts, an ephemeral key and the identity, against 32 bytes for each.
    extra = 4 * 1088 + 2 * 1184 + 1952 - 7 * 32
    assert sent["quantum"] - sent["classic"] == pytest.approx(extra, abs=100)


def test_stages_come_from_both_ends_and_fit_inside_the_whole(tmp_path):
    (cell,) = measure(tmp_path, "stages", "--runs", 3, *HYBRID)
    series = cell["series"]
    for name in columns.STAGES.values():
        assert len(series[name]) == 3
        assert min(series[name]) > 0
    (loaded,) = Results.load(tmp_path / "out.json").cells
    assert min(stages.times(loaded)[stages.REST]) > 0


def test_stages_show_the_cost_of_the_paper_profile(tmp_path):
    (cell,) = measure(tmp_path, "stages", "--runs", 3, "--profile", "paper", *HYBRID)
    series = cell["series"]
    # 64 MiB of Argon2id dwarfs drawing 128 random bytes.
    assert min(series["server_derive_ms"]) > 100 * min(series["device_secret_generation_ms"])
    # Both ends derive at once, and still no time is negative or clamped.
    (loaded,) = Results.load(tmp_path / "out.json").cells
    assert min(stages.times(loaded)[stages.REST]) > 0


def test_twenty_five_users_enrol_without_a_failure(tmp_path):
    found = measure(tmp_path, "multiuser", "-n", "5,25", "--runs", 1, *HYBRID)
    for users, cell in zip((5, 25), found, strict=True):
        series = cell["series"]
        assert (cell["users"], len(cell["samples_ms"]), cell["failures"]) == (users, users, 0)
        assert series["all_done_ms"] == [max(cell["samples_ms"])]
        assert series["throughput_per_s"] == [pytest.approx(1000 * users / max(cell["samples_ms"]))]
        assert {len(series[name]) for name in columns.STAGES.values()} == {users}


def test_users_in_processes_on_one_core_cross_the_emulated_path(tmp_path):
    require_emulation()
    flags = "-n", 2, "--runs", 1, "--processes", "--cpus", 1, "--rtt", 100
    (cell,) = measure(tmp_path, "multiuser", *flags, *HYBRID)
    assert (cell["mode"], cell["cpus"], cell["workers"], cell["failures"]) == ("processes", 1, 1, 0)
    assert min(cell["samples_ms"]) > 3 * 100
    assert cell["series"]["ip_sent_bytes"][0] > 2 * 1088


@pytest.mark.parametrize(
    ("client", "server", "busy", "bound"),
    [(12, 6, 100, True), (6, 12, 100, False), (12, 6, 20, False), (18, None, 100, True)],
)
def test_generator_is_blamed_only_when_it_fills_the_cores(client, server, busy, bound):
    cell = Cell("multiuser", {"users": 10, "cpus": 2})
    cell.record(client_cpu_ms=client, cores_busy_pct=busy)
    if server:
        cell.record(server_cpu_ms=server)
    assert multiuser.generator_bound(cell) is bound


def test_enrolment_takes_three_round_trips(tmp_path):
    """The round trip is long enough that a busy machine cannot add another."""
    require_emulation()
    (cell,) = measure(tmp_path, "network", "--rtt", 800, "--runs", 2, *HYBRID)
    assert cell["emulator"] in ("netem", "tun-relay")
    assert cell["measured_rtt_ms"] == pytest.approx(800, rel=0.05)
    assert min(cell["samples_ms"]) // 800 == 3


def test_another_kind_of_vault_is_not_measured_as_cosmian(tmp_path, keyfile):
    command = [*BENCH, "stages", "--kms", keyfile.config, *HYBRID, "-o", tmp_path / "out.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode
    assert "names a key-file vault" in done.stderr


def test_server_behind_the_path_still_reaches_its_kms(tmp_path):
    require_emulation()
    with Cosmian(tmp_path / "kms") as kms:
        flags = "--rtt", 30, "--loss", 5, "--runs", 2, "--kms", kms.config
        own, cell = measure(tmp_path, "network", *flags, "--vault", "embedded,cosmian", *HYBRID)
    assert (own["vault"], len(own["samples_ms"])) == ("embedded", 2)
    assert (cell["vault"], len(cell["samples_ms"]), cell["failures"]) == ("cosmian", 2, 0)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopped_run_keeps_its_cells_and_leaves_nothing_behind(tmp_path, stop):
    require_emulation()
    before, scratch, output = network_state(), tmp_path / "scratch", tmp_path / "out.json"
    scratch.mkdir()
    command = [*BENCH, "network", "--rtt", "20,3000", "--runs", "2", *HYBRID, "-o", output]
    with subprocess.Popen(
        command,
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.DEVNULL,
        # A shell's background jobs ignore SIGINT, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        wait_until(lambda: (output.exists() and cells(output)) or run.poll() is not None)
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(stop)
    assert children
    wait_until(lambda: all(map(ended, children)))
    assert json.loads(output.read_text())["status"] == "incomplete"
    assert cells(output)[0]["samples_ms"]
    assert network_state() == before
    if stop != signal.SIGKILL:
        assert run.returncode == INTERRUPTED
        assert not list(scratch.iterdir())


def test_another_server_is_measured_from_a_folder_of_invites(tmp_path):
    folder = tmp_path / "invites"
    folder.mkdir()
    with throwaway() as (server, _):
        server.invite_many({f"u{n}": folder / f"u{n}.invite" for n in range(5)}, scheme="quantum")
        (cell,) = measure(tmp_path, "stages", "--invites", folder, "--runs", 2)
        assert sum(device.status == "active" for device in server.devices()) == 4
    assert (cell["scheme"], len(cell["samples_ms"])) == ("quantum", 2)
    assert "server_cpu_ms" not in cell["series"]
    again = bench("stages", "--invites", folder, "--runs", 2, cwd=tmp_path, code=2)
    assert "has 1 quantum invites, and this run needs 6" in again.stderr


def after_warm_up(monkeypatch, name, misbehave):
    """Replace the fourth call of a `Device` method: warm-ups make two, so it is the second run."""
    real, calls = getattr(Device, name), iter(range(100))

    def method(*arguments, **options):
        result = real(*arguments, **options)
        return misbehave(result) if next(calls) == 3 else result

    monkeypatch.setattr(Device, name, method)


def test_failure_is_counted_and_shown(tmp_path, monkeypatch, capsys):
    def time_out(_):
        raise Unavailable("timed out")

    after_warm_up(monkeypatch, "enroll", time_out)
    assert (
        cli.main(["stages", "--runs", "3", *ONCE, *HYBRID, "-o", str(tmp_path / "out.json")]) == 0
    )
    (cell,) = cells(tmp_path / "out.json")
    assert (len(cell["samples_ms"]), cell["failures"], cell["errors"]) == (2, 1, ["timed out"])
    assert len(cell["series"]["failed_after_ms"]) == 1
    assert "timed out" in capsys.readouterr().out


def test_different_keys_end_the_run(tmp_path, monkeypatch, capsys):
    class Wrong:
        def __init__(self, key):
            self.id, self.reveal = key.id, lambda: bytes(32)

    after_warm_up(monkeypatch, "session", Wrong)
    assert cli.main(["run", "--runs", "3", *ONCE, *HYBRID, "-o", str(tmp_path / "out.json")]) == 1
    assert "different keys" in capsys.readouterr().err
    assert cells(tmp_path / "out.json")[0]["failures"] == 1


def test_paper_without_privileges_runs_the_rest_and_says_what_it_needs(tmp_path):
    require_emulation()
    drop = "setpriv", "--bounding-set=-sys_admin,-net_admin"
    flags = "--quick", "--runs", "1", "--profile", "default", "-n", "5", *HYBRID, "-o", "out.json"
    done = subprocess.run([*drop, *BENCH, "paper", *flags], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"CAP_SYS_ADMIN" in done.stderr
    found = cells(tmp_path / "out.json")
    assert {cell["experiment"] for cell in found} == {"run", "stages", "multiuser", "eavesdropper"}
    assert cli.main(["report", str(tmp_path / "out.json"), "--svg", str(tmp_path)]) == 0
    assert {"paper", "stages", "entropy-by-length"} <= {
        path.stem for path in tmp_path.glob("*.svg")
    }


def test_missing_gnu_time_is_named_before_any_work(tmp_path):
    done = bench("run", cwd=tmp_path, code=1, env={"PATH": str(tmp_path)})
    assert "GNU time" in done.stderr
    assert "apt install time" in done.stderr
    assert not list(tmp_path.iterdir())


def test_missing_kit_says_how_to_install_it():
    script = (
        "import sys, bench.cli; sys.modules['psutil'] = None; sys.exit(bench.cli.main(['run']))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith('pip install ".[kit]"\n')


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("run --runs 0", 2, "whole number from 1"),
        ("run --scheme kyber", 2, "classic, quantum, hybrid"),
        ("run --shares 1", 2, "from 2 to 16"),
        ("run --argon2 3", 2, "such as 3/64MiB/4"),
        ("run --argon2 1/9GiB/1", 2, "out of range"),
        ("run --vault cosmian", 2, "needs --kms"),
        ("run --ticket nowhere", 2, "cannot read"),
        ("run --rtt 5", 2, "unrecognized arguments: --rtt 5"),
        ("run --quick", 2, "needs a --file"),
        ("run -o -", 2, "--json"),
        ("run -o .", 2, "not a regular file"),
        ("run --invites nowhere", 2, "not a folder"),
        ("run --invites . --profile paper", 2, "its own"),
        ("run --kms nowhere.toml", 1, "nowhere.toml"),
        ("network --rtt 30ms", 2, "'30ms' is not a number"),
        ("network --loss 100", 2, "from 0 to 90"),
        ("network --rate nan", 2, "not a number"),
        ("network --jitter 5", 2, "Raise --rtt"),
        ("multiuser -n 5,,10", 2, "whole number"),
        ("multiuser --cpus 256", 2, "cores usable here"),
        ("multiuser --invites . --rtt 30", 2, "cannot reach"),
    ],
)
def test_bad_option_gets_one_line(command, code, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(command.split()) == code
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())
