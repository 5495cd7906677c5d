"""The tables of `entropy iid` and `entropy restart`, built from their JSON."""

from typing import Any

from entropy.sp800_90b import RECOMMENDED_BYTES, TITLES
from entropy.view import probability
from ska_kit.document import Section, Table, Verdict

Json = dict[str, Any]


def of_iid(document: Json) -> Section:
    found = document["iid"]
    failed = [t["name"] for t in found["tests"] + found["permutations"] if t["outcome"] == "fail"]
    reason = (
        f"the symbols are not IID ({', '.join(failed)}); `entropy report` has their min-entropy"
    )
    if found["is_iid"]:
        reason = f"the symbols look IID, with {found['min_entropy']:.6f} bits of min-entropy each"
    notes = ["At the standard's level, about 2 in 100 IID samples fail."]
    if document["symbols"] < RECOMMENDED_BYTES:
        notes.append(f"SP 800-90B asks for at least {RECOMMENDED_BYTES:,} symbols.")
    return _section(document, _iid_tables(found), notes, reason)


def of_restart(document: Json) -> Section:
    found = document["restart"]
    both = {"rows": found["rows"], "columns": found["columns"]}
    rows = [
        [
            "Largest count of one symbol",
            *(
                f"{one['largest_count']} (in {name[:-1]} {one['worst']})"
                for name, one in both.items()
            ),
            f"at most {found['cutoff']}",
        ],
        *(
            [title, *(f"{one['estimates'][name]:.6f}" for one in both.values()), ""]
            for name, title in TITLES.items()
            if all(name in one["estimates"] for one in both.values())
        ),
        [
            "Min-entropy, bits per symbol",
            *(f"{one['min_entropy']:.6f}" for one in both.values()),
            f"at least {found['claimed'] / 2:g}",
        ],
    ]
    tables = [Table("Restart test", ["Figure", "Rows", "Columns", "To pass"], rows, remarks=1)]
    for name, one in both.items():
        tables += _iid_tables(one["iid"], f", by {name}") if one["iid"] else []
    reason = f"no entropy is validated ({', '.join(found['failed'])})"
    if not found["failed"]:
        reason = f"the validated min-entropy is {found['min_entropy']:.6f} bits per symbol"
    notes = ["A row is one restart. At the standard's level, 1 sound source in 100 may fail."]
    return _section(document, tables, notes, reason)


def _section(document: Json, tables: list[Table], notes: list[str], reason: str) -> Section:
    summary = f"{document['symbols']:,} {document['bits_per_symbol']}-bit symbols"
    verdict = Verdict(document["verdict"], reason)
    return Section(document["name"], tables=tables, notes=notes, summary=summary, verdict=verdict)


def _iid_tables(found: Json, which: str = "") -> list[Table]:
    tests = [
        [
            test["name"],
            _figure(test["statistic"]),
            "" if test["freedom"] is None else f"{test['freedom']:,}",
            probability(test["p_value"]),
            test["outcome"],
        ]
        for test in found["tests"]
    ]
    rankings = [
        [
            ranking["name"],
            _figure(ranking["statistic"]),
            *(f"{ranking[side]:,}" for side in ("higher", "equal", "lower")),
            ranking["outcome"],
        ]
        for ranking in found["permutations"]
    ]
    return [
        Table(
            f"Tests{which}: one fails if its p-value is below 0.001",
            ["Test", "Statistic", "Degrees of freedom", "p-value", "Result"],
            tests,
            remarks=1,
        ),
        Table(
            f"Permutation tests{which}: one passes once six shuffles reach it from each side",
            ["Statistic", "This order", "Higher", "Equal", "Lower", "Result"],
            rankings,
            remarks=1,
        ),
    ]


def _figure(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
