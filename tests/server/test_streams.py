"""`-` is a stream or is refused, and never a file's name."""

import subprocess

import pytest

from ska.server import restore
from tests.harness.commands import SKA, ska, ska_json


def test_an_invite_goes_through_a_pipe_and_leaves_no_file(deploy, tmp_path):
    site = deploy(nodes=1).start()
    (tmp_path / "-").write_bytes(decoy := site.invite("decoy").read_bytes())
    argv = [*SKA, "invite", "alice", "-o", "-", "--dir", site.path]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=tmp_path) as inviting:
        enrolled = ska_json(
            "enroll", "-", "--home", site.file(), stdin=inviting.stdout, cwd=tmp_path
        )
    assert enrolled["name"] == "alice"
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [decoy]


def test_a_backup_goes_through_a_pipe(plain, tmp_path):
    plain.enrol("alice")
    done = ska("backup", "-o", "-", "--dir", plain.path, text=False, cwd=tmp_path)
    (file := plain.file()).write_bytes(done.stdout)
    assert restore.check(plain.path, file).devices == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", [("invite", "alice"), ("backup",)])
def test_a_stream_that_takes_nothing_fails_and_takes_no_name(plain, words):
    with open("/dev/full", "wb") as full:
        streams = {"capture_output": False, "stdout": full, "stderr": subprocess.PIPE}
        done = ska(*words, "-o", "-", "--dir", plain.path, **streams)
    assert (done.returncode, done.stderr.count("\n"), plain.statuses()) == (1, 1, [])
    assert "No space left" in done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "init --url https://localhost:1 --dir -",
        "init --url https://localhost:1 --kms -",
        "SKA_DIR=- init --url https://localhost:1",
        "SKA_HOME=- enroll invite",
        "invite a b -o -",
        "invite a --json -o -",
        "backup --json -o -",
        "restore -",
        "enroll invite --home -",
        "consumer router -o -",
        "agent --config -",
    ],
)
def test_elsewhere_it_is_refused(tmp_path, line):
    words = line.split()
    env = dict([words.pop(0).split("=")] if "=" in words[0] else [])
    done = ska(*words, cwd=tmp_path, env=env | {"XDG_DATA_HOME": str(tmp_path)})
    assert done.returncode == 2
    assert "cannot be a stream" in done.stderr or "and nothing else" in done.stderr
    assert not list(tmp_path.iterdir())
