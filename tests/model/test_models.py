"""Verifpal finds the attacks that model/ declares, and no other; and no check passes emptily."""

import re

import pytest

from tests.harness.services import ROOT
from tests.model.runs import VERIFPAL, Difference, models, runs

MODELS, RUNS = models(), runs()
needs_verifpal = pytest.mark.skipif(
    not VERIFPAL.exists(), reason="Verifpal is absent; .ci/setup.d/verifpal.sh builds it"
)


def each(chosen):
    return pytest.mark.parametrize("run", chosen, ids=lambda run: run.title)


@needs_verifpal
@each(RUNS)
def test_the_verdicts_are_as_declared(run):
    assert run.surprises(run.verify()) == {}


@needs_verifpal
@each([run.unhindered() for run in RUNS if not run.attacked])
def test_each_party_can_finish(run):
    assert run.surprises(run.verify()) == {}


@needs_verifpal
def test_a_model_that_cannot_finish_is_refused():
    run = next(run for run in RUNS if run.title.startswith("cards"))
    wrong = Difference(name="another key", replace={"SIGN(voucher_key": "SIGN(bob_signing"})
    with pytest.raises(ValueError, match="SIGNVERIF"):
        run._replace(text=wrong.applied_to(run.text)).unhindered().verify()


def test_a_difference_that_no_longer_fits_its_model_is_refused():
    with pytest.raises(ValueError, match="does not have"):
        Difference(name="old", replace={"gone": ""}).applied_to("principal Alice[]")


@pytest.mark.parametrize("name", MODELS)
def test_whatever_holds_in_a_scenario_is_broken_by_one_of_its_twins(name):
    for scenario in MODELS[name].scenario:
        broken = {query for twin in scenario.twin for query in twin.breaks}
        assert broken == set(scenario.held), scenario.name
        assert scenario.held or scenario.falls


@pytest.mark.parametrize("name", MODELS)
def test_the_manual_ties_each_query_to_its_properties(name):
    page = (ROOT / "docs/specification/model.md").read_text()
    [row] = re.findall(rf"(?m)^\| \[{name}\].*", page)
    listed = {
        (promise, query)
        for promise, queries in re.findall(r"(P\d+) ((?:`\w+`(?:, )?)+)", row)
        for query in re.findall(r"\w+", queries)
    }
    assert listed == {
        (promise, query)
        for scenario in MODELS[name].scenario
        for promise, queries in scenario.holds.items()
        for query in queries
    }
