"""Run many seeds, or replay a list of steps."""

import argparse
import sys
import time
import traceback
from collections import Counter

from tests.simulation import script
from tests.simulation.judge import Violation
from tests.simulation.run import run, shrunk


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=100, help="how many seeds")
    parser.add_argument("--steps", type=int, default=script.STEPS, help="steps for each seed")
    parser.add_argument("--shrink", type=int, default=3, help="how many failures to shrink")
    parser.add_argument("--replay", metavar="STEPS", help="steps with semicolons between them")
    args = parser.parse_args()
    return replay(args.replay) if args.replay else search(args)


def replay(steps):
    try:
        print(*run(steps), sep="\n")
    except Violation as violation:
        print(*violation.trace, violation, sep="\n")
        if violation.__cause__:
            traceback.print_exception(violation.__cause__)
        return 1
    return 0


def search(args):
    failures, seen, started = 0, Counter(), time.process_time()
    for seed in range(args.first, args.first + args.seeds):
        steps = script.generate(seed, args.steps)
        try:
            seen.update(line.split(maxsplit=1)[1] for line in run(steps) if line.endswith(": ok"))
        except Violation as violation:
            failures += 1
            print(f"seed {seed}: {violation}", flush=True)
            if failures <= args.shrink:
                print(f"  --replay '{'; '.join(shrunk(steps, violation.rule))}'", flush=True)
    print(
        f"seeds {args.first} to {args.first + args.seeds - 1}: {failures} failed, "
        f"{seen['issue: ok']} keys issued, {seen['collect: ok']} collected, "
        f"{time.process_time() - started:.1f} s of CPU"
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
