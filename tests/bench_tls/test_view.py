"""Tables, notes and plots, on made-up samples."""

import warnings

import pytest

from bench import study
from bench.cell import Cell
from bench.tls import labels
from bench.tls.sweep import Sweep
from bench.tls.view import sections
from ska_kit import figures


def cell(sig, last_byte=100.0, window=10, sent=2000, **params):
    usual = {"group": "X25519", "sig": sig, "mutual": False, "pad_kb": 0, "size_bytes": 0}
    usual |= {"initcwnd": 20, "rtt_ms": 35, "loss_pct": 0, "rate_mbit": None, "jitter_ms": 0}
    made = Cell("tls", usual | params)
    for _ in range(3):
        made.add(70, last_byte_ms=last_byte, server_window_segments=window, handshake_bytes=sent)
    return made


@pytest.mark.parametrize(("window", "explained"), [(33, True), (20, False)])
def test_a_head_start_is_explained_beside_the_plot_only_if_the_window_explains_it(
    window, explained
):
    cells = [
        cell("rsa2048"),
        cell("mldsa65", sent=17_000),
        cell("rsa2048", 212, 20, size_bytes=204_800),
        cell("mldsa65", 178, window, 17_000, size_bytes=204_800),
    ]
    (section,) = sections(cells)
    (caption,) = (plot.caption for plot in section.plots if plot.name == "tls-share")
    assert ("a window of 33 segments, not 20, and takes 3 flights, not 4" in caption) == explained
    assert any("slow start" in note for note in section.notes) == explained


def test_overlaid_files_are_each_compared_with_their_own_first_row():
    cells = [
        cell(sig, ms, file=file)
        for file, times in (("a", (100, 150)), ("b", (200, 220)))
        for sig, ms in zip(("p256", "mldsa65"), times, strict=True)
    ]
    table = sections(cells)[0].tables[1]
    column = table.headers.index("% over first row")
    assert [row[column] for row in table.rows] == ["–", "+50.0", "–", "+10.0"]


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ([{"rtt_ms": 0}, {"rtt_ms": 100, "loss_pct": 1.5}], ["handshake"]),
        ([{"rtt_ms": rtt, "jitter_ms": 5} for rtt in (10, 20)], ["median"]),
        ([{"pad_kb": pad} for pad in (0, 9)], ["median", "slowdown"]),
        ([{"initcwnd": None, "rtt_ms": 0}], ["handshake"]),
    ],
)
def test_plots_follow_what_was_swept_and_draw_without_a_warning(settings, names):
    (section,) = sections([cell(sig, **each) for each in settings for sig in ("p256", "mldsa65")])
    assert [plot.name for plot in section.plots] == [f"tls-{name}" for name in names]
    with warnings.catch_warnings(action="error"):
        assert all(figures.render(plot, "png", 3.3) for plot in section.plots)


def test_no_two_contenders_of_a_presets_sweep_share_a_colour():
    labels.fix_colours()
    for file in study.presets().values():
        if file.parts[-3] == "tls":
            for args in study.read(file, "tls", quick=False).options():
                names = {each.label for each in Sweep.of(args).contenders}
                assert len({figures.style(name).colour for name in names}) == len(names)
