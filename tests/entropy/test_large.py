"""Every byte counts, however long the data. Most limits are scaled down here."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from entropy import fingerprints, keyset, repeats, report, sp800_90b, store
from entropy.report import score
from entropy.sample import Sample
from entropy.sp800_22 import sequences
from entropy.sp800_90b import repeats as suffixes
from tests.entropy.support import DATA, named, seeded, seeded_keys


def test_a_repeat_past_10_mib_fails_within_500_mb(tmp_path):
    data, path = seeded(10 << 20), tmp_path / "data"
    path.write_bytes(data + data[: 1 << 20])
    # A fresh process, because a child's peak of memory starts from its parent's.
    measure = (
        "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:]); "
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    )
    entropy = Path(sys.executable).with_name("entropy")
    command = [sys.executable, "-c", measure, entropy, "report", "--json", path]
    run = subprocess.run(command, capture_output=True, check=True)
    (scored,) = json.loads(run.stdout)["inputs"]
    (test,) = (test for test in scored["tests"] if test["outcome"] == "fail")
    assert (scored["verdict"], test["detail"]) == ("fail", "1,048,576 bytes")
    assert [place["offset"] for place in test["places"]] == [0, 10 << 20]
    assert int(run.stderr) * 1024 < 500e6


def lagged(part):
    values = np.frombuffer(part, np.uint8).copy()
    values[100::200] = values[1::200][: len(values[100::200])]
    return values.tobytes()


def low_rank(part):
    words = np.frombuffer(part, np.uint32).reshape(-1, 32).copy()
    words[:, 31] = words[:, 0] ^ words[:, 9] ^ words[:, 20]
    return words.tobytes()


@pytest.mark.parametrize(
    ("test", "start", "size", "spoil"),
    [
        (None, 0, 0, bytes),
        ("Longest repeat", 1_299_984, 16, lambda part: seeded(1016)[1000:]),
        ("Longest repeat", 700_001, 20, lambda part: bytes(20)),
        ("Predictors", 900_000, 400_000, lagged),
        ("Many sequences", 1_250_008, 49_920, low_rank),
    ],
)
def test_a_fault_past_the_start_fails(test, start, size, spoil, monkeypatch):
    monkeypatch.setattr(report, "NIST_BYTES", 20_000)
    data = bytearray(seeded(1_300_000))
    data[start : start + size] = spoil(bytes(data[start : start + size]))
    found = score(data).to_json()
    assert found["failed"] == ([test] if test else [])
    assert all(each["places"] for each in found["tests"] if each["outcome"] == "fail")


@settings(max_examples=150, deadline=None)
@given(
    st.integers(1, 8), st.sampled_from([0, 1, 32_700, 32_760]), st.integers(0, 140), st.booleans()
)
def test_any_repeat_of_two_words_is_found(width, base, shift, at_end):
    length, first = 2 * -(-64 // width), base + shift * bool(base)
    data = bytearray(seeded(66_000, shift).translate(bytes(b % 2**width for b in range(256))))
    second = len(data) - length if at_end else 65_400 + shift
    data[second : second + length] = data[first : first + length]
    (found,) = repeats.search(bytes(data), width)
    assert found.second - found.first == second - first
    assert found.first <= first <= found.first + found.length - length


def test_duplicates_are_counted_across_runs_on_disk(monkeypatch):
    monkeypatch.setattr(fingerprints, "RUN", 1000)
    monkeypatch.setattr(store, "IN_MEMORY", 1000)
    monkeypatch.setattr("entropy.sample.PIECE", 1000)
    keys = seeded_keys(20_000, 3)
    found, checks = keyset.examine(Sample.of_keys(keys))
    assert found.duplicates == len(keys) - len(set(keys)) > 0
    first, later = (keys[at.offset // 3] for at in named(checks, "Duplicate keys").places[:2])
    assert first == later


def test_keys_reach_the_disk_only_encrypted(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "IN_MEMORY", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    spool, data = store.Spool(), seeded(1000)
    for start in range(0, 1000, 77):
        spool.write(data[start : start + 77])
    stored = spool.finish()
    assert [stored[:], stored[333:700], stored[-1:]] == [data, data[333:700], data[-1:]]
    on_disk = os.pread(stored._descriptor, 2000, 0)
    assert len(on_disk) == 1000
    assert not any(data[i : i + 8] in on_disk for i in range(992))
    assert list(tmp_path.iterdir()) == []


def test_a_temporary_folder_that_fails_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "IN_MEMORY", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(store.StorageError, match="set TMPDIR"):
        store.Spool().write(bytes(101))


def test_bits_sorted_in_parts_give_the_same_estimates(monkeypatch):
    bits = sp800_90b.Symbols.bitstring(bytes(byte & 31 for byte in seeded(30_001)), 5)
    whole = suffixes.find_repeats(bits)
    monkeypatch.setattr(suffixes, "_SORTED_AT_ONCE", 9000)
    assert suffixes.find_repeats(bits) == whole


def test_proportions_and_uniformity_match_the_reference():
    reference, data = (
        json.loads((DATA / "sts-sequences.json").read_text()),
        seeded(7_500_000, "sequences"),
    )
    starts = sequences.starts(len(data))
    tallies = [sequences.tally(data, starts[:25]), sequences.tally(data, starts[25:])]
    spreads, check = sequences.analyse(tallies, len(data))
    assert check.chance > 0.01
    for spread, expected in zip(spreads, reference["tests"].values(), strict=True):
        assert (spread.sequences, list(spread.passed)) == (
            expected["sequences"],
            expected["passed"],
        )
        assert spread.fewest_to_pass == expected["fewest_to_pass"]
        wanted = expected["uniformity"] if spread.sequences >= 55 else []
        assert spread.uniformity == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("row", [[100] * 10 + [90], [0, *[111] * 8, 112, 0], [260, *[82] * 9, 10]])
def test_sequences_that_pass_alone_can_fail_together(row):
    def chance(counts):
        tally = sequences.Tally({"Runs": np.array([counts])}, (1.0, "", 0))
        return sequences.analyse([tally], 125_000_000)[1].chance

    assert chance(row) < 1e-9
    assert chance([100] * 10 + [10]) == 1
