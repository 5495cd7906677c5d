"""`bench report` and `bench compare`, on result files with known contents."""

import csv
import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from bench import cli, compare
from bench.agreement import network, published
from bench.cell import Cell, Samples
from bench.results import Results

HOSTILE = "=1+1<script>document.title='owned'</script>"


def write(path, hybrid=1.3, failures=0, seed=0):
    """The paper's network cells, in which hybrid is `hybrid` times as slow as classic."""
    rng = np.random.default_rng(seed)
    results = Results.start("paper", path)
    for link in network.PAPER_CELLS:
        for scheme, scale in ("classic", 100), ("hybrid", 100 * hybrid):
            cell = results.cell("network", scheme=scheme, mode="process", **link.params)
            cell.info |= {"profile": "paper", "vault": "embedded", "emulator": "netem"}
            cell.info["measured_rtt_ms"] = link.rtt_ms
            for run, sample in enumerate(scale * rng.lognormal(0, 0.03, 30)):
                cell.replicate = run % 5
                cell.add(sample, server_cpu_ms=rng.normal(5, 0.1))
    for _ in range(failures):
        cell.fail(HOSTILE)
    results.save()
    return path


def run(*arguments):
    return cli.main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    outputs = "-o", folder / "page.html", "--csv", folder / "cells.csv", "--png", folder
    raw = "--samples-csv", folder / "samples.csv"
    assert run("report", write(folder / "a.json", failures=2), *outputs, *raw) == 0
    return folder


def test_page_draws_every_plot_in_a_browser_and_runs_no_text(report, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("needs a browser: apt-get install chromium")
    # The frame's script inspects the page, which has no script of its own.
    shutil.copy(report / "page.html", tmp_path)
    (tmp_path / "frame.html").write_text(
        """<iframe src="page.html" onload="const page = this.contentDocument;
        document.body.textContent = 'FOUND' + JSON.stringify([page.title, page.scripts.length,
          [...page.images].filter(i => i.naturalWidth && i.src.startsWith('data:')).length,
          page.querySelectorAll('[src]:not(img), link').length]) + 'FOUND'"></iframe>"""
    )
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    ) + (" --no-sandbox" if os.geteuid() == 0 else "")
    profile, url = f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "frame.html").as_uri()
    dom = subprocess.check_output(["chromium", *flags.split(), profile, url], text=True)
    images = list(report.glob("*.png"))
    assert len(images) == 5
    assert json.loads(dom.split("FOUND")[1]) == ["SKA benchmark report", 0, len(images), 0]
    assert "&lt;script&gt;" in (report / "page.html").read_text()


def test_csv_holds_every_cell_and_sample_and_no_formula(report):
    last = Results.load(report / "a.json").cells[-1]
    *_, row = rows = list(csv.DictReader((report / "cells.csv").read_text().splitlines()))
    assert len(rows) == 2 * len(network.PAPER_CELLS)
    assert (row["runs"], row["failures"], row["emulator"]) == ("32", "2", "netem")
    assert float(row["median_ms"]) == pytest.approx(np.median(last.samples_ms))
    samples = list(csv.DictReader((report / "samples.csv").read_text().splitlines()))
    assert sum(row["measure"] == "elapsed_ms" for row in samples) == 30 * len(rows)
    assert samples[-1]["value"] == "'" + HOSTILE


def test_each_published_figure_stands_beside_its_own_cell(report):
    results = Results.load(report / "a.json")
    rows = {row[0]: row for row in published.overview(results)[0].tables[0].rows}
    (cell,) = (c for c in results.cells if c.params["rtt_ms"] == 200 and "hybrid" in c.label)
    assert len(rows) == 10
    assert rows["200 ms round trip"][1] == "13,000"
    ratio = 13000 / np.median(cell.samples_ms)
    assert float(rows["200 ms round trip"][-1]) == pytest.approx(ratio, rel=0.01)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_by_another_shell_reads_the_same(report, tmp_path, encoding):
    (tmp_path / "b.json").write_text((report / "a.json").read_text(), encoding=encoding)
    assert Results.load(tmp_path / "b.json").cells == Results.load(report / "a.json").cells


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:500], "not a result file"),
        (lambda text: "[]", "not a result file"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 9'), "version 9"),
        (lambda text: text.replace('"samples_ms": [', '"samples_ms": [NaN, '), "finite"),
        (lambda text: text.replace("[6, 6, 6, 6, 6]", "[6, 6]"), "do not add up"),
        (lambda text: text.replace('"network"', '"os"'), "unknown experiment"),
        (lambda text: text.replace('"emulator"', '"other"'), "lacks 'emulator'"),
    ],
)
def test_damaged_file_gets_one_line(report, tmp_path, capsys, damage, cause):
    (tmp_path / "b.json").write_text(damage((report / "a.json").read_text()))
    assert run("report", tmp_path / "b.json") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_report_never_overwrites_its_input(report):
    before = (report / "a.json").read_bytes()
    assert run("report", report / "a.json", "-o", report / "a.json") == 2
    assert (report / "a.json").read_bytes() == before


@pytest.mark.parametrize("flag", ["-o", "--csv", "--samples-csv"])
def test_report_never_overwrites_another_result_file(report, tmp_path, flag):
    other = shutil.copy(report / "a.json", tmp_path / "b.json")
    assert run("report", report / "a.json", flag, other) == 2
    assert other.read_bytes() == (report / "a.json").read_bytes()


def verdicts(capsys, *arguments):
    assert run("compare", *arguments, "--json") == 0
    found = json.loads(capsys.readouterr().out)["differences"]
    return [each for each in found if each["real"]]


def test_compare_finds_the_cells_that_changed_and_no_other(report, tmp_path, capsys):
    slower = write(tmp_path / "b.json", hybrid=2.6)
    real = verdicts(capsys, report / "a.json", slower)
    assert len(real) == len(network.PAPER_CELLS)
    assert all("hybrid" in each["cell"] and each["verdict"] == "slower" for each in real)
    assert not verdicts(capsys, report / "a.json", slower, "--measure", "server_cpu_ms")
    assert not verdicts(capsys, report / "a.json", slower, "--threshold", 150)


def test_smaller_change_is_found_once_the_drift_is_known(tmp_path, capsys):
    for seed in range(6):
        write(tmp_path / "ab"[seed % 2] / f"{seed}.json", (1.3, 1.5)[seed % 2], seed=seed)
    one, other = tmp_path / "a" / "0.json", tmp_path / "b" / "1.json"
    assert not verdicts(capsys, one, other)
    for arguments in (one, other, "--drift", 1), (tmp_path / "a", tmp_path / "b"):
        real = verdicts(capsys, *arguments)
        assert len(real) > len(network.PAPER_CELLS) / 2
        assert all("hybrid" in each["cell"] for each in real)


def test_emulated_delay_is_not_assumed_to_drift():
    def cell(ms, rtt_ms):
        made = Cell("network", {"rtt_ms": rtt_ms})
        for run in range(30):
            made.add(ms + run / 10, client_cpu_ms=5, server_cpu_ms=4)
        return made

    found = compare.differences([(cell(600, rtt), cell(660, rtt)) for rtt in (200, 0)], None, 2)
    assert [each.real for each in found] == [True, False]


def test_compare_sees_failures_that_times_hide(report, tmp_path, capsys):
    (real,) = verdicts(capsys, report / "a.json", write(tmp_path / "b.json", failures=30))
    assert (real["measure"], real["verdict"]) == ("failed_pct", "higher")


def test_compare_does_not_take_one_crowd_for_many_runs():
    a, b = (
        Cell("multiuser", {}, Samples(range(ms, ms + 25)), {"all_done_ms": Samples([ms + 24])})
        for ms in (100, 200)
    )
    a.info["compare_by"] = "all_done_ms"
    assert [each.verdict for each in compare.differences([(a, b)], None, 2)] == ["too few runs"]
