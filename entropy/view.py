"""The tables of a report, built from its JSON, for both the terminal and the page."""

from collections.abc import Iterator
from typing import Any

from entropy.sp800_90b import TITLES
from ska_kit.document import Section, Table, Verdict

Json = dict[str, Any]

_FORMATS = {
    "raw": "raw bytes",
    "bits": "text of 0s and 1s",
    "csv": "a table",
    "json": "JSON",
    "keylog": "a TLS key log",
    "pem": "PEM",
    "der": "DER",
    "ssh": "OpenSSH keys",
}
UNMODELLED = "not modelled"
_LENGTH_EFFECT = (
    "Shannon entropy rises with length: ideal data scores 4.88 at 32 bytes and 7.84 at 1,184. "
    "Post-quantum material scores higher because it is longer, not because it is more random. "
    "Compare each score with the ideal beside it."
)


def of_input(scored: Json) -> Section:
    """Lay out the scores of one file, or of the pool of session keys."""
    form = _FORMATS.get(scored["format"], scored["format"])
    summary = f"{_count(scored['bytes'], 'byte')}, read as {form}"
    if (scored["bits_per_symbol"] or 8) % 8:
        summary = f"{scored['bits_per_symbol']}-bit symbols packed into {summary}"
    if keys := scored["keys"]:
        summary += f", in {keys['count']:,} keys"
    ran = len(scored["tests"]) - len(scored["skipped"])
    reason = f"{len(scored['failed'])} of {ran} tests failed"
    if scored["failed"]:
        reason += f" ({', '.join(scored['failed'])})"
    if scored["skipped"]:
        reason += f"; {len(scored['skipped'])} skipped"
    tables = [_figures(scored), _estimates(scored), _sequences(scored["sequences"]), _tests(scored)]
    tables = [table for table in tables if table.rows]
    verdict, notes = Verdict(scored["verdict"], reason), [*_faults(scored), *scored["notes"]]
    return Section(scored["name"], tables=tables, notes=notes, summary=summary, verdict=verdict)


def of_agreements(scores: Json) -> Section:
    """Lay out the material of all schemes."""
    headers = ["Material", "Bytes", "Keys", "Shannon", "Ideal", "Min-ent.", "Ideal", "Fault"]
    tables = [
        Table(
            f"Scheme {scheme}, in bits per byte",
            headers,
            [_material(row) for row in scores["materials"] if row["scheme"] == scheme],
            remarks=1,
        )
        for scheme in scores["schemes"]
    ]
    notes = [
        _LENGTH_EFFECT,
        "Shannon is the mean over single keys. Min-entropy (SP 800-90B) is of a row's keys "
        "joined; on so little data it swings by a bit or so between runs, for ideal data too.",
        "* has a known structure, such as coefficients modulo 3329 or fixed bits. It can score "
        "below the ideal; the tests see what is left when the structure is removed.",
    ]
    if any(row["structure"] == UNMODELLED for row in scores["materials"]):
        notes.append("Material from liboqs is tested only for duplicates.")
    failed = [f"{r['scheme']} {r['name']}" for r in scores["materials"] if r["verdict"] == "fail"]
    if scores["pool"]["verdict"] == "fail":
        failed.append("the pool of session keys")
    reason = f"faults in {', '.join(failed)}" if failed else "no material shows a fault"
    summary = f"{_count(scores['runs'], 'real agreement')} per scheme, on throwaway keys"
    verdict = Verdict(scores["verdict"], reason)
    return Section("Key agreements", tables=tables, notes=notes, summary=summary, verdict=verdict)


def _material(row: Json) -> list[str]:
    scores = ("shannon", "ideal_shannon", "min_entropy", "ideal_min_entropy")
    return [
        row["name"] + "*" * bool(row["structure"]),
        f"{row['bytes']:,}",
        f"{row['count']:,}",
        *(f"{row[name]:.{3 if 'shannon' in name else 2}f}" for name in scores),
        ", ".join(row["failed"]) or "none",
    ]


def _figures(scored: Json) -> Table:
    ent, found = scored["ent"], scored["sp800_90b"]
    limit, unit = "constant data", _unit(scored)
    if found["limited_by"]:
        view = "bits" if found["limited_on"] == "bitstring" else f"{unit}s"
        limit = f"{TITLES[found['limited_by']]}, on {view}"
    ideal = "mostly 7.2 to 7.4" if scored["bytes"] >= 1_000_000 else "well below 8"
    if unit == "symbol":
        ideal = f"below {found['width']}"
    rows = [
        ["Shannon entropy, bits per byte", _fixed(ent["entropy"]), _fixed(scored["ideal_shannon"])],
        [f"Min-entropy, bits per {unit}", _fixed(scored["min_entropy"]), ideal],
        ["  limited by", limit, ""],
        ["χ²", f"{ent['chi_square']:.2f}", "255"],
        ["Mean", f"{ent['mean']:.4f}", "127.5"],
        ["Monte Carlo π", _fixed(ent["monte_carlo_pi"]), "3.141593"],
        ["Serial correlation", _fixed(ent["serial_correlation"]), "0"],
    ]
    return Table("Scores", ["Figure", "This data", "Ideal, at this length"], rows)


def _unit(scored: Json) -> str:
    return "symbol" if (scored["bits_per_symbol"] or 8) < 8 else "byte"


def _estimates(scored: Json) -> Table:
    found, unit = scored["sp800_90b"], _unit(scored)

    def cell(view: str, name: str, scale: int) -> str:
        return _fixed(found[view][name]["entropy"] * scale) if name in found[view] else "-"

    rows = [
        [title, cell("literal", name, 1), cell("bitstring", name, found["width"])]
        for name, title in TITLES.items()
        if found["limited_by"]
    ]
    for row in rows:
        row.append("skipped: too little data" if row[1:] == ["-", "-"] else "")
        if row[0] == TITLES[found["limited_by"]]:
            row[-1] = "the least"
    headers = ["Estimator", f"On {unit}s", f"On bits × {found['width']}", ""]
    return Table(f"SP 800-90B min-entropy, in bits per {unit}", headers, rows, remarks=1)


def _tests(scored: Json) -> Table:
    rows = []
    for test in scored["tests"]:
        p_values, remarks = test["p_values"], [test["detail"]]
        if len(p_values) > 1:
            remarks = [f"least p of {len(p_values)}"]
        remarks += [" ".join(f"{name}={value:,}" for name, value in test["parameters"].items())]
        p, chance = probability(min(p_values, default=None)), probability(test["chance"])
        rows.append([test["name"], p, chance, test["outcome"], "; ".join(filter(None, remarks))])
    title = f"Tests: one fails if the chance of its result is below {scored['threshold']:.1g}"
    return Table(title, ["Test", "p-value", "Chance ≤", "Result", ""], rows, remarks=2)


def _sequences(spreads: list[Json]) -> Table:
    rows = [
        [
            spread["name"],
            f"{min(spread['passed']):,} of {spread['sequences']:,}",
            f"{spread['fewest_to_pass']:,}",
            probability(min(spread["uniformity"], default=None)) or "-",
            f"{spread['flagged']} of {len(spread['passed'])}",
        ]
        for spread in spreads
    ]
    return Table(
        "SP 800-22 over sequences of 1,000,000 bits; the least, where a test has several p-values",
        ["Test", "Passed at 0.01", "NIST wants", "Uniformity", "Flagged"],
        rows,
        note="Ideal data has a few flags too. The verdict rests on the test Many sequences, below.",
    )


def _faults(scored: Json) -> Iterator[str]:
    """Say where each failed test found its fault."""
    for test in scored["tests"]:
        if test["outcome"] != "fail" or not (places := list(map(_place, test["places"]))):
            continue
        if test["name"] == "Duplicate keys":
            for first, later in zip(places[::2], places[1::2], strict=True):
                yield f"Duplicate keys: the key at {later} equals that at {first}."
        else:
            detail = test["detail"].removeprefix("worst: ")
            yield f"{test['name']}: {detail}, from {' and from '.join(places)}."


def _place(place: Json) -> str:
    more = ", ".join(f"{name} {place[name]}" for name in ("key", "line") if place[name])
    return f"offset {place['offset']:,}" + f" ({more})" * bool(more)


def probability(value: float | None) -> str:
    if value is None:
        return ""
    return _fixed(value) if value >= 1e-4 else f"{value:.1e}" if value >= 1e-99 else "<1e-99"


def _fixed(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.6f}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
