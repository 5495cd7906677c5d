import hashlib
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

from tests.entropy import make_samples

DATA = Path(__file__).parent / "data"
EXPECTED = json.loads((DATA / "samples.json").read_text())["samples"]
SAMPLES = [generate.__name__ for generate in make_samples.GENERATORS]


@cache
def sample(name):
    return getattr(make_samples, name)("public")


def seeded(size, seed=0):
    return hashlib.shake_256(f"entropy tests/{seed}".encode()).digest(size)


def seeded_keys(count, size=32, seed=0):
    data = seeded(count * size, seed)
    return [data[start : start + size] for start in range(0, len(data), size)]


def named(checks, name):
    (check,) = (check for check in checks if check.name == name)
    return check


def entropy_report(*args, command="report", stdin=b"", **options):
    words = [Path(sys.executable).with_name("entropy"), command, *map(str, args)]
    return subprocess.run(words, input=stdin, capture_output=True, check=False, **options)
