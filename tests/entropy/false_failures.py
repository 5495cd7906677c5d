"""Run the real verdict on seeded ideal data, and count how often it fails.

    python -m tests.entropy.false_failures 32:20000 3200:5000 1000000:200

Each argument is BYTES:TRIALS. Sizes that divide by 32 are scored as sets of 32-byte keys.
Failures are too rare to show a bound that is slightly wrong, so it also names the test whose
`chance` most often fell below 1 in 100 and 1 in 1,000. A sound one does so no more often than that.
"""

import argparse
from collections import Counter

from entropy import _jit
from entropy.report import score
from entropy.sample import Sample
from tests.entropy.support import seeded

LEVELS = (0.01, 0.001)


def run(size, trials, seed="ci"):
    """Return the number of failures, and how often each test fell below each of `LEVELS`."""
    failures, below = 0, {level: Counter() for level in LEVELS}
    for trial in range(trials):
        data = seeded(size, f"{seed}/{size}/{trial}")
        report = score(Sample(data, key_sizes=None if size % 32 else 32))
        failures += report.verdict == "fail"
        for level, names in below.items():
            checks = (check for suite in report.checks.values() for check in suite)
            names.update(check.name for check in checks if check.outcome(level) == "fail")
    return failures, below


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plans", nargs="+", metavar="BYTES:TRIALS")
    parser.add_argument("--seed", default="public")
    args = parser.parse_args()
    _jit.INTERPRET_UP_TO_BITS = 0  # Over many trials, loading Numba pays at any size.
    for plan in args.plans:
        size, trials = map(int, plan.split(":"))
        failures, below = run(size, trials, args.seed)
        worst = "; ".join(
            f"below {level}: {names.most_common(1)}" for level, names in below.items()
        )
        print(f"{size:,} bytes: {failures} of {trials:,} failed; {worst}", flush=True)


if __name__ == "__main__":
    main()
