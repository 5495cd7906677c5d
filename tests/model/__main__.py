"""Run the symbolic models: python -m tests.model [WORDS]"""

import argparse
import subprocess
import sys
import time

from tests.model.runs import MAX_SECONDS, VERIFPAL, runs


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.model", description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="only the runs with this in the title")
    parser.add_argument("--sessions", type=int, help="of each party (default: as declared)")
    parser.add_argument("--seconds", type=int, default=MAX_SECONDS, help="at most, for each run")
    parser.add_argument("--attacks", action="store_true", help="show the expected attacks too")
    parser.add_argument("--source", action="store_true", help="print Verifpal's input instead")
    args = parser.parse_args()
    if not (chosen := [run for run in runs() if args.words in run.title]):
        parser.error(f"no run has {args.words!r} in its title")
    if args.source:
        print(*(f"// {run.title}\n{run.source()}" for run in chosen), sep="\n")
        return 0
    if not VERIFPAL.exists():
        parser.error("Verifpal is absent; .ci/setup.d/verifpal.sh builds it")
    failed = False
    for run in chosen:
        began = time.monotonic()
        try:
            reports = run._replace(sessions=args.sessions or run.sessions).verify(args.seconds)
        except subprocess.TimeoutExpired:
            print(f"{'TOO LONG':9}{args.seconds:6.1f} s  {run.title}", flush=True)
            failed = True
            continue
        surprises = run.surprises(reports)
        verdict = "WRONG" if surprises else "attacked" if run.attacked else "holds"
        print(f"{verdict:9}{time.monotonic() - began:6.1f} s  {run.title}", flush=True)
        for name, report in reports.items():
            if name in surprises or (args.attacks and run.attacked):
                print(f"  {name}: {surprises.get(name, report['summary'])}")
        failed |= bool(surprises)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
