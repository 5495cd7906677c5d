"""`bench traffic`, with real devices, agents and a key server on the stepped clock."""

import time

import pytest

from bench.cell import Cell
from bench.cli import main
from bench.traffic.pair import open_pair
from bench.traffic.view import break_even, sections

pytestmark = pytest.mark.usefixtures("path")


def test_a_pairs_upkeep_is_counted_and_weighed_against_each_contender(bench, tmp_path):
    results = bench("traffic --hours 1 --per-day 720 --link-lifetime 1200")["results"]
    sizes = {r["sig"]: min(r["series"]["ip_bytes"]) for r in results if r["item"] == "connection"}
    assert sizes["static-psk"] < sizes["ska-psk"] < sizes["mldsa65-resumed"]
    assert sizes["mldsa65-resumed"] < sizes["mldsa65-cached"] < sizes["mldsa65"]
    (once,) = (each for each in results if each["item"] == "once")
    assert once["calls"]["enrolment"]["enrol"] == 2
    for upkeep in (each for each in results if each["item"] == "upkeep"):
        # Three lifetimes need at least three links, each with a post-quantum signature both ways.
        assert 3 <= upkeep["calls"]["offer"] <= 10
        assert upkeep["series"]["ip_bytes_a_day"][0] > 24 * upkeep["calls"]["offer"] * 2 * 3309
    assert main(["report", str(tmp_path / "results.json"), "--svg", str(tmp_path)]) == 0
    assert (tmp_path / "traffic.svg").exists()


def test_an_agents_own_timers_follow_the_clock_and_the_clock_is_given_back():
    real = time.time
    with open_pair(link_lifetime=600) as pair:
        pair.enrol()
        pair.start_agents()
        pair.live(10, keys_per_day=1)
        # No key is asked for in this half hour, so every call is an agent's own doing.
        spent = pair.count(lambda: pair.live(1800, keys_per_day=1))
        assert time.time() - real() == pytest.approx(1810, abs=1)
    assert spent.calls["offer"] >= 3
    assert time.time is real


@pytest.mark.parametrize(
    ("upkeep", "saving", "count"), [(1000, 300, 4), (900, 300, 4), (0, 1, 1), (10, 0, None)]
)
def test_break_even(upkeep, saving, count):
    assert break_even(upkeep, saving) == count


def test_the_break_even_takes_the_highest_upkeep():
    def cell(measure, value, **params):
        made = Cell("traffic", params, info={"calls": {}, "link_lifetime_s": 3600})
        made.add(1, **{measure: value})
        return made

    cells = [
        cell("ip_bytes", size, item="connection", group="X25519", sig=sig)
        for sig, size in (("mldsa65", 3000), ("static-psk", 900), ("ska-psk", 1000))
    ] + [
        cell("ip_bytes_a_day", spent, item="upkeep", per_day=per_day, agents=agents, hours=24)
        for spent, per_day, agents in ((100, 1, False), (9000, 9, False), (21_000, 9, True))
    ]
    _, full, static = sections(cells)[0].tables[-1].rows
    assert (full[2:], static[2:]) == (["2,000", "5", "11"], ["-100", "never", "never"])
