import shutil
import subprocess
from dataclasses import astuple

import pytest

from entropy import ent
from tests.entropy.support import seeded

INPUTS = {
    **{f"{size} bytes": seeded(size) for size in (6, 7, 32, 1001, 393_216, 393_217, 1_000_003)},
    "text": b"The quick brown fox jumps over the lazy dog.\n" * 99,
    "edge of the circle": b"\xff\xff\xff\x00\x00\x00\xff\xff\xff\x00\x00\x01",
}


@pytest.mark.parametrize("name", INPUTS)
def test_figures_equal_those_of_the_real_ent(name):
    if not shutil.which("ent"):
        pytest.skip("ent is not installed; run .ci/setup.d/entropy.sh")
    run = subprocess.run(["ent", "-t"], input=INPUTS[name], capture_output=True, check=True)
    printed = [float(field) for field in run.stdout.splitlines()[1].split(b",")[2:]]
    assert astuple(ent.figures(INPUTS[name])) == pytest.approx(printed, abs=1e-6)


def test_undefined_figures_are_none():
    assert astuple(ent.figures(b"\x07\x07")) == (0, 510, 7, None, None)


@pytest.mark.parametrize(
    ("size", "mean"),
    [(1, 0), (16, 3.942065), (32, 4.881787), (65, 5.78455), (1184, 7.8365), (10**6, 7.999816)],
)
def test_ideal_shannon_entropy_depends_on_length(size, mean):
    assert ent.ideal_shannon(size) == pytest.approx(mean, abs=1e-6)
