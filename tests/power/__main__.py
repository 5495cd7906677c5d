"""Cut the power at every point of SKA's work on ext4, and print a JSON report."""

import argparse
import json
import sys
import time

import pytest

from tests.power.run import run
from tests.power.stories import STORIES


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.power", description=__doc__)
    parser.add_argument("--story", action="append", choices=STORIES, help="by default, all")
    parser.add_argument("--seed", type=int, default=1, help="chooses the torn writes")
    parser.add_argument("--tries", type=int, default=1, help="random tears of each kind per flush")
    args = parser.parse_args()
    stories, started = args.story or [each for each in STORIES if each != "short"], time.monotonic()

    def progress(text):
        print(f"{time.monotonic() - started:.0f} s: {text}", file=sys.stderr, flush=True)

    try:
        report = run(stories, args.seed, args.tries, progress)
    except pytest.skip.Exception as missing:
        parser.exit(1, f"{missing}\n")
    print(json.dumps(report | {"seconds": round(time.monotonic() - started)}, indent=2))
    return 1 if report["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
