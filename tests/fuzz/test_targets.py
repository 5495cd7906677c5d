"""Each target reaches its parser, and the fuzzer runs."""

import subprocess
import sys
from pathlib import Path

import pytest

from ska.protocol.structures import pack, unpack
from ska.protocol.trust import Warrant
from tests.fuzz import lab as labs
from tests.fuzz import targets
from tests.fuzz.lab import Case, Hang, Lab

# Where junk does no harm, and so is passed over.
LENIENT = (
    "adopted, attestation",  # A warrant for the device itself needs none.
    "cards, warrant",  # A device does not keep a wrong card of its own.
    "cards, attestation",
    "application, warrant",  # Nor does the server, when it confirms a rejoin.
    "application, attestation",
    "prepare, warrant",  # An admin that has the authority's key needs no warrant.
)
# The signed structures whose bodies a target must get at.
SIGNED = {
    "calls": ("offer", "prekey", "key claim"),
    "replies": ("offer", "prekey", "key claim", "warrant", "attestation", "charter"),
    "cards": ("warrant", "attestation", "charter"),
    "admin-calls": ("warrant", "charter"),
    "rejoins": ("prekey", "warrant"),
}


@pytest.mark.parametrize("name", targets.TARGETS)
def test_every_seed_is_accepted_and_junk_is_refused(name):
    with Lab() as lab:
        cases = targets.load(name)(lab)
        for kind in SIGNED.get(name, ()):
            assert any(f", {kind} " in title for title in cases), kind
        for title, case in cases.items():
            for seed in case.seeds:
                case.read(seed)
            assert all(map(case.accepts, [b"", b"\xff\n"])) == title.startswith(LENIENT), title


def test_an_input_in_place_of_a_signed_body_is_signed():
    with Lab() as lab:
        case = targets.load("cards")(lab)["admin's, warrant 0"]
        warrant = unpack(Warrant, case.seeds[0])
        assert case.accepts(pack(warrant._replace(name="car")))
        assert not case.accepts(pack(warrant._replace(name="dav")))


def test_a_foreign_error_or_a_hang_is_a_finding(monkeypatch):
    def spin(_):
        while True:
            pass

    monkeypatch.setattr(labs, "HANG_CPU_SECONDS", 0.05)
    with Lab():
        with pytest.raises(ValueError, match="invalid literal"):
            Case(int, []).accepts(b"x")
        with pytest.raises(Hang):
            Case(spin, []).accepts(b"")


def test_a_short_run_of_the_fuzzer_covers_new_code_and_finds_nothing(tmp_path):
    pytest.importorskip("atheris", reason="atheris is absent; pip install -e '.[dev-fuzz]'")
    options = "structures", "--runs", "3000", "--seconds", "200", "--seed", "1", "-o", tmp_path
    done = subprocess.run(
        [sys.executable, "-m", "tests.fuzz", *options],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    executions, edges, last_new, findings = map(int, done.stdout.splitlines()[1].split()[1:])
    assert (executions, findings) == (3000, 0)
    assert edges > 20
    assert last_new > 20
