"""Columns and groupings that the agreement experiments share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from bench import plots, stats, view
from bench.agreement.timer import series_name
from bench.cell import Cell, Samples
from bench.net import Conditions
from ska.protocol import observer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


BASELINE = "classic"
OVERHEAD_HEADERS = ("Over classic, ms [95% CI]", "Over classic, % [95% CI]")
CPU_HEADERS = ("Client CPU ms", "Server CPU ms")
# What tells one set-up from another, and how its value reads.
SETUP = {
    "sweep": "{}",
    "profile": "{} profile",
    "argon2": "Argon2id {}",
    "vault": "{} vault",
    "shares": "{} shares",
}
STAGES = {
    f"{stage} ({side})": series_name(side, stage)
    for side, stage in (
        ("device", observer.KEY_GENERATION),
        ("device", observer.SECRET_GENERATION),
        ("device", observer.WRAP),
        ("server", observer.UNWRAP),
        ("server", observer.DERIVE),
        ("server", observer.SYMMETRIC_KEY),
        ("device", observer.DERIVE),
        ("device", observer.SYMMETRIC_KEY),
        ("device", observer.SESSION_KEY),
    )
}


def scheme(cell: Cell) -> str:
    return view.name(str(cell.params["scheme"]), cell)


def samples(cell: Cell, series: str | None = None) -> Samples:
    return cell.series.get(series, Samples()) if series else cell.samples_ms


def baseline(cell: Cell, cells: Sequence[Cell]) -> Cell | None:
    """The other cell that differs only in that its scheme is classic."""
    wanted = cell.params | {"scheme": BASELINE}
    return next((other for other in cells if other.params == wanted and other is not cell), None)


def overhead(cell: Cell, cells: Sequence[Cell], series: str | None = None) -> list[str]:
    """The columns under `OVERHEAD_HEADERS`."""
    base = baseline(cell, cells)
    estimates = stats.overhead(samples(cell, series), samples(base, series) if base else [])
    return [view.interval(estimate, signed=True) for estimate in estimates]


def mean(cell: Cell, series: str) -> str:
    return view.figure(stats.mean(samples(cell, series)).value)


def cpu(cell: Cell) -> list[str]:
    """Means, since CPU adds up and GNU time counts it in coarse steps."""
    return [mean(cell, "client_cpu_ms"), mean(cell, "server_cpu_ms")]


def stages_in(cells: Sequence[Cell]) -> dict[str, str]:
    return {label: name for label, name in STAGES.items() if any(name in c.series for c in cells)}


def medians[X](
    cells: Sequence[Cell], x: Callable[[Cell], X], series: str | None = None
) -> dict[str, dict[X, stats.Estimate]]:
    """Each scheme's medians along `x`, ready to plot."""
    return {
        name: {x(cell): stats.median(samples(cell, series)) for cell in own}
        for name, own in view.group(cells, scheme).items()
    }


def setting(cells: Sequence[Cell]) -> str:
    return " ".join(dict.fromkeys(map(_setting, cells)))


def _setting(cell: Cell) -> str:
    if "server" in cell.info:
        return f"The server is {cell.info['server']}, so its CPU and stages are not seen."
    text = f"Server: {_setup(cell, ['profile', 'vault'])}."
    if cost := cell.info.get("argon2_cost"):
        text += " Argon2id has {} passes, {} KiB and {} lanes.".format(*cost.split("/"))
    if "server_cpu" in cell.info:
        text += " It runs at {server_host}, on {server_cores} cores of {server_cpu}.".format(
            **cell.info
        )
    return text


def _setup(cell: Cell, names: Sequence[str]) -> str:
    return ", ".join(SETUP[name].format(cell.fact(name)) for name in names if cell.fact(name))


def by_setup(
    cells: Sequence[Cell],
    section: Callable[[Sequence[Cell]], view.Section],
    series: str | None = None,
) -> list[view.Section]:
    """A section for each set-up that was swept, after one that sets them side by side."""
    files = view.group(cells, lambda cell: cell.params.get("file")).values()
    varied = [
        name
        for name in SETUP
        if any(len({cell.params.get(name) for cell in own}) > 1 for own in files)
    ]
    sections = []
    for label, own in view.group(cells, partial(_setup, names=varied)).items():
        sections.append(made := section(own))
        if label:
            stem, made.title = made.title, f"{made.title} ({label})"
            for plot in made.plots:
                plot.name += "" if label in plot.name else f"-{label}"
    if set(varied) - {"sweep"}:
        sections.insert(0, _side_by_side(stem, cells, varied, series))
    return sections


def _side_by_side(
    title: str, cells: Sequence[Cell], varied: Sequence[str], series: str | None
) -> view.Section:
    others: list[Callable[[Cell], str]] = [
        lambda cell: str(Conditions.from_params(cell.params)),
        lambda cell: f"{cell.params.get('users')} users",
        lambda cell: f"{cell.params.get('cpus')} cores",
    ]
    others = [other for other in others if len(set(map(other, cells))) > 1]

    def row(cell: Cell) -> str:
        return ", ".join([_setup(cell, varied), *(other(cell) for other in others)])

    def draw(figure: Figure) -> None:
        found = medians(cells, row, series)
        values = [each.value for own in found.values() for each in own.values()]
        log = max(values) > 10 * min(values)
        label = "Median time, ms" + " (logarithmic)" * log
        plots.points(figure.subplots(), found, label, log=log)
        plots.share_legend(figure)

    rows = [
        [row(cell), scheme(cell), view.interval(stats.median(samples(cell, series))), *cpu(cell)]
        for cell in cells
    ]
    table = view.Table("", ["Set-up", "Scheme", "Median ms [95% CI]", *CPU_HEADERS], rows, 2)
    name = "-".join(filter(None, [cells[0].experiment, cells[0].params.get("mode"), "setups"]))
    plot = view.Plot(name, "Median time in each set-up, with its 95% interval.", draw)
    return view.Section(f"{title}, by set-up", tables=[table], plots=[plot])
