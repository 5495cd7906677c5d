"""Results beside those of Nugroho, Ikram and Kaafar (SIN 2024), read off that paper's plots."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from bench import plots, stats, view
from bench.agreement import columns, multiuser_view, network
from bench.net import Conditions
from bench.results import Cell, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCHEME = "hybrid"
DEFAULT_MS = 870
NETWORK_MS = {
    Conditions(rtt_ms=30): 2700,
    Conditions(rtt_ms=70): 5200,
    Conditions(rtt_ms=200): 13000,
    Conditions(loss_pct=5): 2300,
    Conditions(loss_pct=10): 3500,
    Conditions(loss_pct=15): 5400,
    Conditions(loss_pct=20): 7000,
    Conditions(rate_mbit=10): 1050,
    Conditions(rate_mbit=50): 900,
    Conditions(rate_mbit=100): 870,
}
USERS_MS = {5: 1100, 25: 5300}
OVERHEADS = {"quantum": "+99 ms (15%)", "hybrid": "+199 ms (29%)"}
METHOD = (
    "The published figures are for hybrid, read off the plots of Nugroho, Ikram and Kaafar, "
    "“Performance Evaluation of Quantum-Secure Symmetric Key Agreement”, SIN 2024. As there, "
    "times are of whole processes."
)
CAVEAT = (
    "The paper's prototype ran on other hardware (AWS, 2 and 4 vCPUs), so a ratio mixes the "
    "machine with the design. `bench peers` measures the published sequence on this machine."
)


class Pair(NamedTuple):
    label: str
    published_ms: int
    samples_ms: list[float]
    failures: int


def overview(results: Results) -> list[view.Section]:
    by_experiment = view.group(results.cells, lambda cell: cell.experiment)
    processes = [c for c in by_experiment.get("run", []) if c.params["mode"] == "process"]
    crowds = by_experiment.get("multiuser", [])
    pairs = _pairs(processes, by_experiment.get("network", []), crowds)
    rows = [
        [
            pair.label,
            view.figure(pair.published_ms),
            view.interval(median := stats.median(pair.samples_ms)),
            view.figure(stats.mean(pair.samples_ms).value),
            str(len(pair.samples_ms)),
            str(pair.failures),
            view.figure(pair.published_ms / median.value),
        ]
        for pair in pairs
    ]
    here = "Here, median ms [95% CI]", "Mean ms", "Samples", "Failed"
    headers = "Cell", "Published ms", *here, "Published / median"
    findings = _findings(processes, by_experiment.get("stages", []), crowds)
    tables = [
        view.Table("Elapsed time of hybrid", headers, rows),
        view.Table("Other findings", ["Finding", "Published", "Here"], findings, labels=3),
    ]
    section = view.Section("Beside the published figures", METHOD, [t for t in tables if t.rows])
    if pairs:
        caption = "Elapsed time of a hybrid agreement, as published and as measured here."
        section.plots.append(view.Plot("paper", caption, partial(_draw, pairs)))
    section.notes = [CAVEAT]
    return [section]


def _pairs(processes: Sequence[Cell], paths: Sequence[Cell], crowds: Sequence[Cell]) -> list[Pair]:
    most = max((cell.params["cpus"] for cell in crowds), default=0)
    found: list[tuple[Cell, str, int | None, str | None]] = []
    found += [(cell, "default network", DEFAULT_MS, None) for cell in processes]
    for cell in paths:
        path = network.path_of(cell)
        label = f"{path} round trip" if path.rtt_ms else str(path)
        found.append((cell, label, NETWORK_MS.get(path), None))
    for cell in crowds:
        if cell.params["cpus"] == most:
            users = cell.params["users"]
            found.append((cell, f"{users} users", USERS_MS.get(users), multiuser_view.ALL_DONE))
    return [
        Pair(label, ms, columns.samples(cell, series), cell.failures)
        for cell, label, ms, series in found
        if ms and columns.scheme(cell) == SCHEME
    ]


def _findings(
    processes: Sequence[Cell], stages: Sequence[Cell], crowds: Sequence[Cell]
) -> list[list[str]]:
    rows = []
    for cell in processes:
        ms, percent = columns.overhead(cell, processes)
        if ms != view.MISSING and (published := OVERHEADS.get(columns.scheme(cell))):
            rows.append(
                [f"{columns.scheme(cell)} over classic", published, f"{ms} ms; {percent} %"]
            )

    by_scheme = {columns.scheme(cell): cell for cell in stages if cell.samples_ms}
    if {SCHEME, columns.BASELINE} <= by_scheme.keys():
        ours, base = by_scheme[SCHEME].series, by_scheme[columns.BASELINE].series
        gaps = {
            label: stats.overhead(ours[name], base[name])[0]
            for label, name in columns.stages_in(stages).items()
        }
        # A stage whose gap could be chance explains nothing.
        real = {label: gap for label, gap in gaps.items() if gap.low > 0}
        here = "none beyond chance"
        if real:
            label = max(real, key=lambda label: real[label].value)
            here = f"{label}: {view.interval(real[label], signed=True)} ms"
        rows.append(["Stage that adds most to hybrid", "key generation", here])

    for cell in crowds:
        if columns.scheme(cell) == SCHEME and (change := multiuser_view.gain(cell, crowds)):
            finding = f"Twice the cores ({cell.params['cpus']}), {cell.params['users']} users"
            rows.append(
                [finding, "50 to 60% better", f"{view.interval(change, signed=True)} % time"]
            )
    return rows


def _draw(pairs: Sequence[Pair], figure: Figure) -> None:
    series = {
        SCHEME: {pair.label: stats.median(pair.samples_ms) for pair in pairs},
        plots.Reference("as published"): {
            pair.label: stats.Estimate(pair.published_ms) for pair in pairs
        },
    }
    label = "Median elapsed time, ms (logarithmic)"
    plots.points(figure.subplots(), series, label, log=True)
    plots.share_legend(figure)
