"""Replicates, result files that are kept, resuming, and cells that fail their check."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from bench import cli
from bench.net import NetworkPath
from bench.results import Results
from bench.session import Session
from tests.bench.support import BENCH, bench, cells, ended, require_emulation, wait_until

STAGES = "stages", "--scheme", "hybrid"


def measured(tmp_path, replicate, runs):
    results, order = Results.start("run", tmp_path / "out.json"), []
    session = Session(results, replicate, 3)
    own = [session.cell("run", name=name) for name in "abc"]
    session.measure(own, lambda cell: order.append(cell.params["name"]), runs, "")
    return "".join(order)


def test_replicates_share_the_runs_and_each_contender_takes_each_place(tmp_path):
    orders = [measured(tmp_path, replicate, 7) for replicate in range(3)]
    assert orders == ["abcbcacab", "bcacab", "cababc"]


def test_run_that_is_cut_short_goes_on_where_it_stopped(tmp_path):
    results, values = Results.start("run", tmp_path / "out.json"), iter(range(5))

    def attempt(results, replicate):
        session = Session(results, replicate, 2)
        own = [session.cell("run", name=name) for name in "ab"]
        session.measure(own, lambda cell: cell.add(next(values)), 6, "")

    with pytest.raises(StopIteration):
        attempt(results, 0)
    results.save()
    results, values = Results.load(results.path), iter(range(5, 100))
    attempt(results, 1)
    attempt(results, 0)
    attempt(results, 0)
    a, b = Results.load(results.path).cells
    assert a.samples_ms.by_replicate() == {0: [0, 3, 4], 1: [6, 7, 10]}
    assert b.samples_ms.by_replicate() == {0: [1, 2, 11], 1: [5, 8, 9]}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_a_later_replicate_ends_its_process_and_resume_adds_the_rest(
    tmp_path, capsys, stop
):
    scratch, output = tmp_path / "scratch", tmp_path / "out.json"
    scratch.mkdir()
    with subprocess.Popen(
        [*BENCH, *STAGES, "--runs", "6", "--replicates", "3", "-o", output],
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        wait_until(output.exists)
        assert cli.main(["stages", "--resume", str(output)]) == 2
        assert "another run is writing" in capsys.readouterr().err
        wait_until(lambda: json.loads(output.read_text())["finished"])
        wait_until(lambda: len(psutil.Process(run.pid).children(recursive=True)) > 1)
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(stop)
    wait_until(lambda: all(map(ended, children)))
    assert not list(scratch.iterdir())
    (before,) = Results.load(output).cells
    assert Results.load(output).status == "incomplete"

    bench("stages", "--resume", output, cwd=scratch)
    (after,) = Results.load(output).cells
    assert after.samples_ms.sizes == [2, 2, 2]
    assert after.samples_ms[: len(before.samples_ms)] == before.samples_ms
    assert Results.load(output).status == "complete"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    bench(*STAGES, "--runs", 1, "-o", "out.json", cwd=folder)
    return (folder / "out.json").read_text()


@pytest.fixture
def output(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out.json").write_text(finished)
    return tmp_path / "out.json"


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("stages -o out.json", 2, "--force"),
        ("stages -o out.json --force --kms nowhere.toml", 1, "nowhere.toml"),
        ("stages -o out.json --force --dry-run", 0, "bench stages"),
        ("stages --resume out.json", 0, "Results are in"),
        ("stages --scheme hybrid --runs 1 --resume out.json", 0, "Results are in"),
        ("stages --runs 2 --resume out.json", 2, "other options"),
        ("stages --resume out.json -o other.json", 2, "resume a copy"),
        ("run --resume out.json", 2, "`bench stages --resume`"),
    ],
)
def test_result_file_is_kept(output, finished, capsys, words, code, said):
    assert cli.main(words.split()) == code
    assert said in capsys.readouterr().err
    assert output.read_text() == finished


def test_force_replaces_the_file(output):
    assert (
        cli.main(["stages", "--scheme", "classic", "--runs", "1", "-o", "out.json", "--force"]) == 0
    )
    assert [cell["scheme"] for cell in cells(output)] == ["classic"]


def test_resuming_on_another_machine_needs_force_and_leaves_a_remark(output, capsys):
    document = json.loads(output.read_text())
    document["machine"]["cpu"] = "Z80"
    output.write_text(json.dumps(document))
    assert cli.main(["stages", "--resume", "out.json"]) == 2
    assert "cpu Z80, then" in capsys.readouterr().err
    assert cli.main(["stages", "--resume", "out.json", "--force"]) == 0
    assert "cpu Z80, then" in Results.load(output).warnings[0]


def test_cell_that_fails_its_check_is_marked_and_later_resumed(tmp_path, monkeypatch, capsys):
    require_emulation()
    monkeypatch.chdir(tmp_path)
    apply = NetworkPath.apply

    def too_slow_at_100(path, wanted):
        apply(path, type(wanted)(rtt_ms=120) if wanted.rtt_ms == 100 else wanted)

    words = ["network", "--scheme", "hybrid", "--rtt", "100,200", "--runs", "1"]
    with monkeypatch.context() as patched:
        patched.setattr(NetworkPath, "apply", too_slow_at_100)
        assert cli.main([*words, "-o", "out.json"]) == 1
    shown = capsys.readouterr()
    assert "not the 100 ms asked for" in shown.out
    assert "--resume out.json" in shown.err
    (before,) = cells("out.json")
    assert before["rtt_ms"] == 200

    assert cli.main(["network", "--resume", "out.json"]) == 0
    assert [cell["rtt_ms"] for cell in cells("out.json")] == [200, 100]
    assert cells("out.json")[0] == before
    assert not Results.load(tmp_path / "out.json").skipped
