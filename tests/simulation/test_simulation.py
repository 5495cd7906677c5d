import pytest

from tests.simulation import script, world
from tests.simulation.judge import Violation
from tests.simulation.planted import BUGS
from tests.simulation.run import Fleet, run, shrunk


@pytest.mark.parametrize("seed", range(100))
def test_no_property_fails(seed):
    run(script.generate(seed))


@pytest.mark.parametrize("seed", [3, 11, 24])
def test_a_seed_gives_the_same_steps_and_outcomes(seed):
    assert run(script.generate(seed)) == run(script.generate(seed))


def test_the_short_form_takes_every_kind_of_step():
    taken = {step.split()[0] for seed in range(100) for step in script.generate(seed)}
    known = {name[3:].replace("_", "-") for name in vars(Fleet) if name.startswith("do_")}
    assert taken == known - {"mend"}


@pytest.fixture
def plant(monkeypatch):
    # Made first, so that no bug outlives its test in a template.
    world.template("classic"), world.template("hybrid")
    return lambda bug: bug.plant(monkeypatch)


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, plant):
    bug = BUGS[name]
    run(steps := script.generate(bug.seed))
    plant(bug)
    with pytest.raises(Violation, match=f"^{bug.rule}:"):
        run(steps)


def test_a_failure_shrinks_to_a_few_steps_that_replay(plant):
    plant(bug := BUGS["a collector keeps the leaf that it took"])
    steps = shrunk(script.generate(bug.seed), bug.rule)
    assert [step.split()[0] for step in steps] == ["agree", "collect-again"]
    with pytest.raises(Violation, match="collected a key twice"):
        run("; ".join(steps))
