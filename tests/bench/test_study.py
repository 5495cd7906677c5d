"""Experiment files, presets, and the servers that they describe."""

import json

import numpy as np
import pytest

from bench import cli, study, view
from bench.agreement import eavesdropper, network, published
from bench.net import Conditions
from bench.options import conditions
from bench.results import Results
from tests.bench.support import bench, cells

MINE = """
[schemes.Mine]
shares = ["ML-KEM-1024", "X25519"]
kems = ["ML-KEM-1024"]
signatures = ["ML-DSA-87"]
"""
STUDY = f"""
title = "Costs"
differences = ["Nothing is published yet."]
replicates = 2
{MINE}
[defaults]
runs = 2
scheme = ["classic", "mine"]

[quick]
runs = 1

[[sweep]]
name = "shares"
command = "run"
mode = "library"
shares = [2, 5]

[[sweep]]
name = "cost"
command = "stages"
argon2 = ["1/64KiB/1", "2/16MiB/1"]
quick = false
"""


@pytest.fixture
def planned(tmp_path, monkeypatch, capsys):
    """Give the sweeps that a command would run, or its complaint."""
    monkeypatch.chdir(tmp_path)

    def plan(words, text=STUDY):
        (tmp_path / "s.toml").write_text(text)
        cli.main([*words.split(), "--dry-run"])
        assert not (tmp_path / "bench-results").exists()
        return capsys.readouterr().err.splitlines()

    return plan


def test_study_sweeps_own_schemes_shares_and_costs(tmp_path):
    (tmp_path / "s.toml").write_text(STUDY)
    shown = bench("study", "s.toml", "--scheme", "mine", "-o", "out.json", cwd=tmp_path).stdout
    two, five, cheap, dear = found = cells(tmp_path / "out.json")
    assert [cell["replicates"]["samples_ms"] for cell in found] == [[1, 1]] * 4
    assert five["share_kems"] == "ML-KEM-1024 X25519 ML-KEM-1024 X25519 ML-KEM-1024"
    more = five["series"]["tcp_sent_bytes"][0] - two["series"]["tcp_sent_bytes"][0]
    assert more == pytest.approx(2 * (1568 + 48) + 32 + 48, abs=60)
    assert (cheap["argon2_cost"], dear["argon2_cost"]) == ("1/64/1", "2/16384/1")
    assert min(dear["series"]["server_derive_ms"]) > min(cheap["series"]["server_derive_ms"])
    for words in "Nothing is published yet.", "--scheme mine", "5 shares", "Argon2id 2/16384/1":
        assert words in shown
    assert cli.main(["report", str(tmp_path / "out.json")]) == 0


def test_own_scheme_needs_only_its_definition(tmp_path):
    (tmp_path / "bench.toml").write_text(MINE)
    done = bench("run", "--scheme", "mine", "--runs", 1, "--json", cwd=tmp_path)
    assert [c["device_signatures"] for c in json.loads(done.stdout)["results"]] == ["ML-DSA-87"] * 2


def test_command_quick_form_and_names_choose_sweeps(planned):
    shares = "shares: bench run --runs=2 --scheme=classic,mine --mode=library --shares=2,5"
    assert planned("run --file s.toml") == planned("study s.toml --sweep shares") == [shares]
    assert planned("study s.toml --quick") == [shares.replace("runs=2", "runs=1")]


def test_an_option_overrides_only_the_sweeps_that_have_it(tmp_path):
    (tmp_path / "s.toml").write_text(STUDY + 'kms = "kms.toml"')
    plan = study.read(tmp_path / "s.toml", None, quick=False)
    plan.overrides = ["--mode", "process", "--runs", "9"]
    first, second = plan.options()
    assert (first.mode, first.runs, second.runs) == (["process"], 9, 9)
    assert not hasattr(second, "mode")
    assert second.kms == tmp_path / "kms.toml"


@pytest.mark.parametrize(
    ("words", "old", "new", "cause"),
    [
        ("study s.toml", "shares = [2, 5]", "share = 2", "Did you mean shares?"),
        ("study s.toml", "runs = 2", "rnus = 2", "Did you mean runs?"),
        ("study s.toml", "[2, 5]", "[2, 50]", "shares: argument --shares: '50'"),
        ("study s.toml", "[2, 5]", "[]", "must be a number"),
        ("study s.toml", '"stages"', '"stage"', "cost: set command to one of"),
        ("study s.toml", "replicates = 2", "replicates = 0", "from 1 to 1000"),
        ("study s.toml", '["ML-KEM-1024"]', '["ML-KEM-9"]', "cannot use the scheme mine"),
        ("study s.toml", "schemes.Mine", "schemes.other", "no scheme 'mine'"),
        ("study s.toml", "schemes.Mine", "schemes.hybrid", "built in"),
        ("study s.toml", "title =", "title", "not valid TOML"),
        ("study s.toml --rtt 5", "", "", "unrecognized arguments: --rtt 5"),
        ("study s.toml --sweep costs", "", "", "Choose from: shares, cost"),
        ("network --file s.toml", "", "", "no sweep of `bench network`"),
        ("paper --file s.toml", "", "", "Leave out one"),
        ("study", "", "", "name an experiment file"),
    ],
)
def test_mistake_is_named_before_any_work(planned, words, old, new, cause):
    (line,) = planned(words, STUDY.replace(old, new) if old else STUDY)
    assert cause in line


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("name", study.presets())
def test_preset_is_a_valid_file_that_lists_its_differences(name, quick):
    plan = study.read(study.presets()[name], None, quick)
    assert len(plan.options()) == len(plan.sweeps)
    assert plan.study.differences or not plan.study.citation


def test_paper_preset_has_the_papers_cells():
    plan = study.read(study.presets()["paper"], None, quick=False)
    sweeps = {args.sweep: args for args in plan.options()}
    emulated = [sweeps[name] for name in ("delay", "loss", "bandwidth")]
    paths = [path for args in emulated for path in conditions(args)]
    assert paths == list(published.NETWORK_MS)
    assert [Conditions(), *paths] == network.PAPER_CELLS
    assert {(args.runs, args.mode, args.profile) for args in emulated} == {(30, "process", "paper")}
    assert sweeps["users"].users == [5, 10, 15, 20, 25]
    assert {tuple(args.scheme) for args in sweeps.values()} == {("classic", "quantum", "hybrid")}


def test_classifier_finds_a_difference_in_either_direction_and_invents_none():
    rng = np.random.default_rng(0)
    a, b, c = (list(rng.normal(centre, 1, 4000)) for centre in (0, 0, 2))
    # The best that any classifier can do, two standard deviations apart, is 84.1%.
    for pair, truth in ((a, b), 50), ((a, c), 84.1), ((c, a), 84.1), (([7] * 9, [7] * 20), 50):
        found = eavesdropper.accuracy(*pair)
        assert found.low < truth < found.high


def test_eavesdropper_sees_size_and_not_entropy(tmp_path):
    flags = "--scheme", "classic,hybrid", "--runs", 40, "--replicates", 2
    bench("eavesdropper", *flags, "-o", "out.json", cwd=tmp_path)
    classic, hybrid = Results.load(tmp_path / "out.json").cells
    assert set(hybrid.series["shares_bytes"]) == {hybrid.info["wrapped_shares_bytes"]}
    assert min(hybrid.series["stream_bytes"]) > hybrid.info["wrapped_shares_bytes"] + 1952
    for row in view.sections_of([classic, hybrid])[0].tables[0].rows:
        by_entropy, by_size, at_equal_sizes = (float(text.split()[0]) for text in row[2:])
        assert by_entropy == by_size == 100
        assert at_equal_sizes < 90
