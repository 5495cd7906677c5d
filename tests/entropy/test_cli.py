import base64
import json
import os
import pty
import re
import resource
import subprocess
import sys

import pytest

from entropy import cli
from tests.entropy.support import entropy_report, seeded, seeded_keys


@pytest.fixture
def good(tmp_path):
    path = tmp_path / "good.hex"
    path.write_text("".join(key.hex() + "\n" for key in seeded_keys(400)))
    return path


def test_json_has_an_entry_for_each_input_and_a_failure_exits_1(good):
    run = entropy_report(good, "--json", "-", stdin=bytes(5000))
    first, second = json.loads(run.stdout)["inputs"]
    assert (run.returncode, run.stderr) == (1, b"")
    fields = ("name", "format", "bytes", "verdict")
    assert [first[field] for field in fields] == [str(good), "hex", 12_800, "pass"]
    assert first["shannon"] == pytest.approx(first["ideal_shannon"], abs=0.01)
    assert 4 < first["min_entropy"] < 8
    assert [second[field] for field in fields] == ["-", "raw", 5000, "fail"]
    assert (second["shannon"], second["min_entropy"]) == (0, 0)


def test_raw_keys_with_a_key_size_score_as_their_lines_do(good):
    run = entropy_report(good, "-", "--key-size", 32, "--json", stdin=b"".join(seeded_keys(400)))
    first, second = json.loads(run.stdout)["inputs"]
    for test in first["tests"]:
        test["places"] = [place | {"line": None} for place in test["places"]]
    assert first | {"name": "-", "format": "raw"} == second


def test_one_key_is_inconclusive_and_loads_nothing_slow():
    run = entropy_report("-", stdin=seeded(32), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +(\w+)", run.stderr.decode()))
    assert run.returncode == 0
    assert "numpy" in imported
    assert not imported & {"numba", "scipy", "matplotlib", "ska", "cryptography"}
    assert re.search(rb"Rank +skipped +needs 4,864 bytes", run.stdout)
    assert b"Verdict: inconclusive" in run.stdout


def test_no_output_holds_a_key_and_the_caveat_is_said_once(tmp_path):
    key = seeded(32)
    path, page = tmp_path / "<b>[red]&\x1b.hex", tmp_path / "page.html"
    path.write_text((key.hex() + "\n") * 100)
    table = entropy_report(path, path, "--html", page).stdout
    html = page.read_bytes()
    plots = [base64.b64decode(svg) for svg in re.findall(rb'base64,([^"]+)', html)]
    assert len(plots) == 8
    assert b"<b>[red]&\\x1b.hex" in table
    assert b"&lt;b&gt;[red]&amp;\\x1b.hex" in html
    document = entropy_report(path, "--json").stdout
    for output in (table, html, document):
        assert output.count(b"cannot prove a key unpredictable") == 1
    for output in (table, html, document, *plots):
        for form in (key, key.hex().encode(), base64.b64encode(key)):
            assert form[:10] not in output
    # With a sign, the bias of each bit would spell out the key.
    assert set(json.loads(document)["inputs"][0]["keys"]["bias"]) == {10}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["absent"], "cannot read absent: No such file"),
        (["."], "Is a directory"),
        (["-"], "no data"),
        (["good.hex", "--format", "bits"], "line 1 has a character that is not bits"),
        (["good.hex", "--key-size", "33"], "33-byte keys"),
        (["good.hex", "--html", "absent/page.html"], "cannot write"),
        (["--html", "good.hex"], "would overwrite"),
        (["huge"], "over 16 GiB"),
        (["/dev/zero"], "may never end"),
        (["good.hex", "--key-type", "rot13"], "choose from symmetric, x25519-public"),
    ],
)
def test_unreadable_input_gets_one_line_and_exit_2(good, args, cause):
    before = good.read_bytes()
    with good.with_name("huge").open("wb") as huge:
        huge.truncate(17 << 30)
    run = entropy_report(*args, cwd=good.parent)
    assert (run.returncode, run.stdout, run.stderr.count(b"\n")) == (2, b"", 1)
    assert cause in run.stderr.decode()
    assert good.read_bytes() == before


@pytest.mark.parametrize(
    "args", [["-", "--runs", "3"], ["--format", "hex"], ["--runs", "0"], ["-", "-"]]
)
def test_options_that_do_not_go_together_are_refused(args):
    run = entropy_report(*args)
    assert run.returncode == 2
    assert b"error:" in run.stderr


def test_long_work_shows_progress_on_a_terminal_and_keeps_json_clean(good):
    screen, terminal = pty.openpty()
    command = [os.path.join(os.path.dirname(sys.executable), "entropy"), "report", "--json", good]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as run:
        os.close(terminal)
        shown = b""
        try:
            while chunk := os.read(screen, 4096):
                shown += chunk
        except OSError:  # How Linux reports that the other end has closed.
            pass
        os.close(screen)
        assert json.load(run.stdout)["verdict"] == "pass"
    assert b"Scoring" in shown
    assert b"%" in shown


def test_without_the_kit_it_says_how_to_get_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert cli.main(["report", "-"]) == 2
    assert 'pip install ".[kit]"' in capsys.readouterr().err


def test_parameters_and_places_are_in_the_table_and_the_json():
    keys = seeded_keys(400)
    keys[66] = keys[40]
    content = "id,key\n" + "".join(f"{i},{key.hex()}\n" for i, key in enumerate(keys))
    table = entropy_report("-", stdin=content.encode()).stdout.decode()
    assert re.search(r"Block frequency .* n=102,400 M=128 N=800", table)
    assert "offset 2,112 (key 67, line 68) equals that at offset 1,280 (key 41, line 42)" in table
    (scored,) = json.loads(entropy_report("-", "--json", stdin=content.encode()).stdout)["inputs"]
    tests = {test["name"]: test for test in scored["tests"]}
    assert tests["Block frequency"]["parameters"] == {"n": 102_400, "M": 128, "N": 800}
    assert tests["Duplicate keys"]["places"][1] == {"offset": 2112, "key": 67, "line": 68}


@pytest.mark.parametrize("megabytes", [40, 70, 100, 150, 250, 350, 450])
def test_too_little_memory_is_an_error_and_never_a_verdict(megabytes):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20, megabytes << 20))

    run = entropy_report("-", stdin=seeded(3_000_000), preexec_fn=limit, timeout=120)
    assert (run.returncode, run.stdout) == (2, b"")
    assert b"Traceback" not in run.stderr
    assert b"memory" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("work", "status", "said"),
    [
        ("1", 1, b""),
        ("os._exit(1)", 2, b"ended with status 1"),
        ("os.kill(os.getpid(), 9)", 2, b"ended with signal 9"),
        ("int('a' + ' secret')", 2, b"ValueError at"),
        ("os.kill(os.getppid(), 15) or time.sleep(60)", 130, b"interrupted"),
        ("os.kill(os.getppid(), 9) or time.sleep(60)", -9, b"interrupted"),
    ],
)
def test_only_work_that_finishes_gives_its_status(work, status, said):
    code = f"import os, time; from entropy.supervisor import *; exit(supervise(lambda: {work}))"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert run.returncode == status
    assert said in run.stderr
    assert b"secret" not in run.stderr
