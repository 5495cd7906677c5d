import itertools
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from bench import primitives
from bench.cli import main
from bench.results import Results
from bench.session import Session
from tests.harness.services import require_liboqs


def by_name(document):
    return {(e["library"], e["algorithm"], e["operation"]): e for e in document["results"]}


def test_every_algorithm_of_cryptography_runs_with_its_standard_sizes(bench):
    cells = by_name(bench("primitives --filter cryptography --runs 2"))
    assert len(cells) == 3 * 19
    assert all(len(c["samples_ms"]) == 2 and not c["failures"] for c in cells.values())
    kem = cells["cryptography", "ML-KEM-768", "decapsulate"]
    assert (kem["public_key_bytes"], kem["ciphertext_bytes"]) == (1184, 1088)
    signature = cells["cryptography", "ML-DSA-65", "verify"]
    assert (signature["public_key_bytes"], signature["signature_bytes"]) == (1952, 3309)


def test_liboqs_runs_beside_cryptography_and_plots(bench, tmp_path):
    require_liboqs()
    cells = by_name(bench("primitives --filter MLKEM768,falcon-padded-512"))
    assert {name[:2] for name in cells} == {
        ("cryptography", "ML-KEM-768"),
        ("liboqs", "ML-KEM-768"),
        ("liboqs", "Falcon-padded-512"),
    }
    assert cells["liboqs", "Falcon-padded-512", "sign"]["signature_bytes"] == 666
    assert main(["report", str(tmp_path / "results.json"), "--svg", str(tmp_path)]) == 0
    assert {p.stem for p in tmp_path.glob("*.svg")} == {
        f"primitives-{kind}{part}" for kind in ("kem", "sig") for part in ("", "-sizes")
    }


def test_without_liboqs_the_rest_runs_and_says_what_is_missing(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "bench", "primitives", "--filter", "ed25519,falcon", "--json"],
        env=os.environ | {"OQS_INSTALL_PATH": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Not measured: Falcon" in done.stderr
    assert len(json.loads(done.stdout)["results"]) == 3


def test_replicates_share_the_runs(bench):
    cells = bench("primitives --filter x25519 --runs 5", replicates=2)["results"]
    assert [cell["replicates"]["samples_ms"] for cell in cells] == [[3, 2]] * 3


def test_a_sample_of_a_long_timing_is_the_mean_of_many_calls(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(primitives.time, "perf_counter", lambda: next(ticks))
    samples, effort = [], primitives.Effort(least=1, most=200, seconds=40, sample_seconds=10)
    calls = list(primitives._repeat(samples, effort, int, itertools.repeat(())))
    assert (len(calls), samples) == (1 + 40, [1000] * 4)


def test_an_unknown_algorithm_gets_the_usable_ones(capsys):
    assert main(["primitives", "--filter", "ml-kem,sike"]) == 2
    assert "no algorithm matches 'sike'; use ML-KEM-768, " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("ML-KEM-768", lambda public: (public.encapsulate()[1], bytes(32))),
        ("Ed25519", lambda key, message: key.sign(message[1:])),
    ],
)
def test_a_wrong_result_is_a_failure_and_not_a_time(tmp_path, name, wrong):
    algorithm = next(each for each in primitives._from_cryptography() if each.name == name)
    results = Results.start("primitives", tmp_path / "r.json")
    *_, last = cells = primitives.open_cells(algorithm, Session(results))
    primitives.measure(replace(algorithm, produce=wrong), primitives.Effort(2, 2, 0), cells)
    assert (last.failures, last.samples_ms) == (1, [])
    assert primitives.sections(results.cells)[0].tables[0].rows[0][3] == "–"
