"""What goes into a paper: LaTeX, figures at a width, overlays, and the mark of a stand-in."""

import csv
import itertools
import re
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from bench import cli, report, view
from bench.agreement import columns, network
from bench.cell import Cell
from bench.results import Results
from ska_kit import figures, terminal

AWKWARD = r"[a_b] 100% $x$ \input{c} & #1 ~^ --"


def write(path, scale=1.0):
    """Every experiment of the agreement, with a stand-in among the schemes."""
    rng, results = np.random.default_rng(0), Results.start("study", path)
    kinds = [
        *(("run", {"mode": "library", "shares": count}) for count in (2, 16)),
        ("stages", {}),
        *(("network", {"mode": "process", **each.params}) for each in network.PAPER_CELLS[4:8]),
        *(
            ("multiuser", {"users": users, "cpus": cpus, "mode": "threads"})
            for users, cpus in itertools.product((5, 25), (1, 2))
        ),
    ]
    for (experiment, params), scheme in itertools.product(kinds, ("classic", "hybrid", "fake")):
        cell = results.cell(experiment, scheme=scheme, profile="paper", **params)
        cell.info |= {"emulator": "netem", "measured_rtt_ms": 0.1, "wrapped_shares_bytes": 320}
        cell.stand_in = "padded X25519" if scheme == "fake" else None
        for run, ms in enumerate(
            scale * rng.lognormal(5, 0.2 + params.get("loss_pct", 0) / 15, 12)
        ):
            cell.replicate = run % 3
            stages = {name: ms / 5 ** (n + 1) for n, name in enumerate(columns.STAGES.values())}
            cell.add(ms, all_done_ms=2 * ms, server_cpu_ms=ms / 3, **stages)
    results.save()
    return path


def run(*arguments):
    return cli.main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return write(folder / "fast.json"), write(folder / "slow.json", 3)


def drawn(plot, width, monkeypatch):
    """The figure as it is saved, with each text that shows and its place."""
    found, real = [], Text.draw

    def draw(text, renderer):
        real(text, renderer)
        if text.get_visible() and text.get_text():
            found.append((text, text.get_window_extent(renderer)))

    with monkeypatch.context() as patched:
        patched.setattr(Text, "draw", draw)
        patched.setattr(Figure, "savefig", lambda figure, *_, **__: figure.draw_without_rendering())
        figures.render(plot, "png", width)
    return found[0][0].get_figure(root=True), dict(found)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("width", "count"), [(3.3, 2), (8, 1)])
def test_every_figure_is_fit_to_print(files, monkeypatch, width, count):
    runs = [Results.load(file) for file in files[:count]]
    sections = report._sections(runs, ["fast", "slow"][:count], overlay=True)
    colours = {}
    for plot in (plot for section in sections for plot in section.plots):
        figure, texts = drawn(plot, width, monkeypatch)
        assert figure.get_figwidth() == width
        assert any("stand-in" in text.get_text() for text in texts), plot.name
        for text, box in texts.items():
            assert all(figure.bbox.padded(1).contains(*at) for at in box.corners()), text
        for (a, one), (b, other) in itertools.combinations(texts.items(), 2):
            assert not one.padded(-0.5).overlaps(other.padded(-0.5)), (plot.name, a, b)
        assert len({(axes.get_xlim(), axes.get_ylim()) for axes in figure.axes}) == 1
        (legend,) = figure.legends
        assert len(legend.texts) == 3 * count
        for axes in figure.axes:
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
                line = handle[0] if isinstance(handle, tuple) else handle
                colours.setdefault(label.split()[0], set()).add(line.get_color())
    assert list(colours) == ["classic", "hybrid", "fake†"]
    assert [len(each) for each in colours.values()] == [1, 1, 1]
    assert len(set.union(*colours.values())) == 3


def test_overlay_takes_each_baseline_from_the_same_file(files):
    sections = report._sections(list(map(Results.load, files)), ["fast", "slow"], overlay=True)
    overheads = next(t for s in sections for t in s.tables if t.title == "Overhead")
    rows = {row[0]: row[-1] for row in overheads.rows}
    assert rows["hybrid (fast)"] == rows["hybrid (slow)"]


def test_latex_compiles_and_keeps_users_text_as_text(files, tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs apt-get install texlive-latex-recommended poppler-utils")
    small = Results.load(files[0])
    for key in list(small._cells)[3:]:
        del small._cells[key]
    small.path = tmp_path / "small.json"
    small.save()
    flags = "--overlay", "--labels", f"{AWKWARD},b", "--latex", tmp_path
    assert run("report", *files, *flags) == 0
    assert run("report", small.path, "--pdf", tmp_path, "--width", "84mm") == 0
    inputs = "".join(rf"\input{{{file.name}}}\clearpage" for file in tmp_path.glob("*.tex"))
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        rf"{inputs}\includegraphics{{run-library.pdf}}\end{{document}}"
    )

    def output(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True, errors="replace")

    log = output("pdflatex", "-no-shell-escape", "-halt-on-error", "paper.tex")
    assert "Overfull" not in log
    assert "too large" not in log
    text = output("pdftotext", "-layout", "paper.pdf", "-")
    assert r"100% $x$ \input{c} & #1" in text
    assert "Stand-in: padded X25519" in text
    points = re.search(r"Page size: +([\d.]+)", output("pdfinfo", "run-library.pdf"))[1]
    assert float(points) == pytest.approx(84 / 25.4 * 72, abs=0.1)
    assert "Type 3" not in output("pdffonts", "run-library.pdf")


def test_stand_in_is_marked_in_every_table(files, capsys):
    for section in view.sections_for(Results.load(files[0])):
        for table in section.tables:
            assert [text for row in table.rows for text in row if "fake" in text]
            assert "fake" not in [text for row in table.rows for text in row]
            assert table.note == "† Stand-in: padded X25519."
    assert run("compare", *files) == 0
    assert "† Stand-in: padded X25519." in capsys.readouterr().out


def test_padded_signature_of_an_old_file_is_a_stand_in():
    entry = Cell("tls", {"sig": "falcon512"}, info={"size_only": True}).to_entry()
    del entry["stand_in"], entry["replicates"]
    assert Cell.from_entry(entry).label == "tls sig=falcon512†"


@pytest.mark.parametrize("flag", ["--csv", "--samples-csv"])
def test_each_csv_row_says_where_it_comes_from(files, tmp_path, flag):
    assert run("report", *files, flag, tmp_path / "rows.csv") == 0
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert {row["file"] for row in rows} == set(map(str, files))
    for row in rows:
        assert row["stand_in"] == ("padded X25519" if row["scheme"] == "fake" else "")
        assert (row["profile"], row["wrapped_shares_bytes"]) == ("paper", "320")
        assert all(row[name] for name in ("machine_cpu", "version_cryptography"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--width 3", "such as 3.3in"), ("--width 1cm", "from 2.5in"), ("--labels a", "--labels")],
)
def test_bad_option_gets_one_line(files, capsys, flags, cause):
    assert run("report", *files, *flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_wide_table_is_cut_between_columns_and_not_inside_figures(capsys):
    values = [f"{n}00,000 [{n}00,001, {n}00,002]" for n in range(1, 13)]
    table = view.Table("", ["Scheme", *["Median ms [95% CI]"] * 12], [["hybrid", *values]])
    terminal.show([view.Section("Wide", tables=[table])])
    rows = [line for line in capsys.readouterr().out.splitlines() if "hybrid" in line]
    assert len(rows) > 1
    assert all(any(value in row for row in rows) for value in values)
