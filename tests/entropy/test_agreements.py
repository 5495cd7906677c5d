import base64
import json
import os
import subprocess
import sys

import pytest

from entropy import agreements, plots, sp800_22
from entropy.decode import decode
from entropy.report import score
from entropy.sample import Sample
from entropy.sp800_22.stream import Stream
from ska import Device
from ska.protocol.crypto import kem, signatures
from ska.server.throwaway import throwaway
from tests.entropy.support import entropy_report, seeded_keys


@pytest.fixture(scope="module")
def collected():
    return agreements.collect(agreements.SCHEMES, 4)


def test_the_command_scores_every_kind_and_leaves_nothing_behind(tmp_path):
    scratch, page = tmp_path / "scratch", tmp_path / "page.html"
    scratch.mkdir()
    places = {"TMPDIR": scratch, "SKA_HOME": scratch / "home", "SKA_DIR": scratch / "dir"}
    options = ("--runs", 3, "--scheme", "hybrid", "--json", "--html", page)
    run = entropy_report(*options, env=os.environ | places)
    scores = json.loads(run.stdout)
    # These keys are really random, so a verdict of fail has its small chance.
    assert run.returncode == (scores["verdict"] == "fail")
    assert {row["kind"] for row in scores["materials"]} == set(agreements.KINDS)
    rows = {row["name"]: row for row in scores["materials"]}
    assert (rows["root key"]["count"], rows["share"]["count"]) == (3, 12)
    assert rows["root key"]["ideal_shannon"] == pytest.approx(4.881787)
    assert rows["ML-KEM-768 public key"]["shannon"] == pytest.approx(7.7965, abs=0.05)
    assert scores["pool"]["bytes"] >= 1_000_000
    assert page.read_text().count("<img") == 6
    assert list(scratch.iterdir()) == []


def test_an_unknown_scheme_is_a_usage_error():
    run = entropy_report("--scheme", "hybird")
    assert (run.returncode, run.stderr.count(b"\n")) == (2, 1)
    assert b"choose from classic, quantum, hybrid" in run.stderr


def test_a_planted_fault_fails_its_row_and_no_key_is_reported(collected):
    materials, pool = collected
    hybrid = dict(materials["hybrid"])
    hybrid["root key", ""] = hybrid["root key", ""] * 2
    scores = agreements.score_material({"hybrid": hybrid}, seeded_keys(200), 4)
    rows = {row["name"]: row for row in scores["materials"]}
    assert (scores["verdict"], scores["pool"]["verdict"]) == ("fail", "pass")
    assert "Duplicate keys" in rows["root key"]["failed"]
    assert len(set(pool)) == len(pool) >= agreements.POOL_KEYS
    text = json.dumps(scores)
    for key in (key for keys in hybrid.values() for key in keys):
        assert key[:9].hex() not in text
        assert base64.b64encode(key[:9]).decode() not in text
    assert len(plots.agreement_figures(json.loads(text))) == 2


def test_real_material_has_no_gross_fault(collected):
    for material in collected[0].values():
        for (kind, algorithm), keys in material.items():
            sample = Sample.of_keys(keys, structure=agreements._STRUCTURES.get((kind, algorithm)))
            assert score(sample, budget=1e-9).verdict != "fail", (kind, algorithm)


@pytest.mark.parametrize("name", ["ML-KEM-768", "ML-KEM-1024"])
def test_ml_kem_ciphertexts_are_flagged_only_if_their_structure_is_ignored(name):
    _, public = kem.find(name).generate(os.urandom)
    boxes = [kem.find(name).encapsulate(public)[1] for _ in range(4000)]
    sample = Sample.of_keys(boxes, structure=agreements._STRUCTURES["wrapped share", name])
    raw, uniform = (
        sp800_22.run_test("Approximate entropy", Stream(part.data)).chance
        for part in (sample, sample.uniform_part)
    )
    assert raw < 1e-9 < uniform


def test_ml_dsa_public_keys_pass():
    generate = signatures.SIGNATURES["ML-DSA-65"].generate
    keys = [generate(lambda size, seed=seed: seed)[1] for seed in seeded_keys(100)]
    structure = agreements._STRUCTURES["public key", "ML-DSA-65"]
    assert score(Sample.of_keys(keys, structure=structure)).verdict == "pass"


def test_the_output_of_ska_session_is_read_as_its_keys():
    with throwaway() as (server, scratch):
        server.invite("alice", scratch / "invite")
        Device.enroll(scratch / "invite", scratch / "home").close()
        command = [sys.executable, "-m", "ska", "session", "--home", scratch / "home", "--json"]
        printed = [subprocess.check_output(command) for _ in range(2)]
        keys = server.collect_many("alice", [json.loads(line)["key_id"] for line in printed])
    sample = decode(b"".join(printed))
    assert (sample.format, sample.data) == ("json", b"".join(key.reveal() for key in keys))
