"""Fuzz the project's parsers with atheris: python -m tests.fuzz TARGET... | all

A finding is an exception that is not one of the project's own, a hang, or runaway memory. The
input and traceback of each kind are saved. Mend the parser, then add a row to test_findings.py.
Set TMPDIR to a folder in memory for more executions a second.
"""

import argparse
import io
import multiprocessing
import os
import random
import re
import sys
import tempfile
import traceback
from contextlib import redirect_stderr
from pathlib import Path

import atheris

from tests.fuzz import targets

PROJECT = "ska", "entropy", "bench"
MAX_INPUT_BYTES = 32 * 1024
MAX_MEMORY_MB = 2048
# Python's own hangs are caught sooner, by CPU time. This is for native code and for waiting.
MAX_SECONDS = 120


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="+", choices=[*targets.TARGETS, "all"])
    parser.add_argument("--seconds", type=int, default=20, help="for each target (default: 20)")
    parser.add_argument("--runs", type=int, default=-1, help="stop a target after this many")
    parser.add_argument("--seed", type=int, default=0, help="for the mutations (default: random)")
    parser.add_argument("-o", "--output", type=Path, help="for logs and findings (default: new)")
    args = parser.parse_args()
    output = args.output or Path(tempfile.mkdtemp(prefix="ska-findings-"))
    output.mkdir(parents=True, exist_ok=True)
    print(f"{'target':20}{'executions':>12}{'edges':>8}{'last new at':>13}{'findings':>10}")
    failed = False
    with atheris.instrument_imports(include=PROJECT, enable_loader_override=False):
        for name in targets.TARGETS if "all" in args.targets else args.targets:
            failed |= run(name, Path(tempfile.mkdtemp(prefix=f"{name}-", dir=output)), args)
    print(f"Logs and findings are in {output}")
    return int(failed)


def run(name, folder, args):
    """libFuzzer ends the process that it runs in, so each target gets its own."""
    with tempfile.TemporaryDirectory(prefix="ska-fuzz-") as scratch:
        with redirect_stderr(io.StringIO()):  # Atheris names each module that it instruments.
            arguments = targets.load(name), folder, Path(scratch), args
        process = multiprocessing.get_context("fork").Process(target=fuzz, args=arguments)
        process.start()
        process.join()
    log = (folder / "log").read_text(errors="replace")
    progress = re.findall(r"(?m)^#(\d+)\s+(\w+)\s+cov: (\d+)", log) or [(0, "", 0)]
    executions, _, edges = progress[-1]
    grew = next(at for at, _, covered in progress if covered == edges)
    findings = len(list(folder.glob("*.txt"))) + bool(process.exitcode)
    print(f"{name:20}{executions:>12}{edges:>8}{grew:>13}{findings:>10}", flush=True)
    return bool(findings)


def fuzz(target, folder, scratch, args):
    from tests.fuzz.lab import Hang, Lab
    from tests.fuzz.mutate import mutate

    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    tempfile.tempdir = str(scratch)
    # The first byte of an input chooses the case.
    cases = list(target(Lab()).items())
    seeds = [bytes([at]) + seed for at, (_, case) in enumerate(cases) for seed in case.seeds]
    (corpus := scratch / "corpus").mkdir()
    for at, seed in enumerate(seeds):
        (corpus / str(at)).write_bytes(seed)

    def test(data):
        name, case = cases[int.from_bytes(data[:1]) % len(cases)]
        try:
            case.accepts(data[1:])
        except (Exception, Hang) as error:
            keep(folder, name, data[1:], error)

    def change(data, most, seed):
        chance = random.Random(seed)
        # Most changes break an input, so a walk that never went back would lose the deep paths.
        data = chance.choice(seeds) if chance.random() < 0.3 else data
        changed = mutate(data[1:], chance, lambda part: atheris.Mutate(part, len(part) + 64))
        return (data[:1] + changed)[:most]

    options = {
        "max_total_time": args.seconds,
        "runs": args.runs,
        "seed": args.seed,
        "max_len": MAX_INPUT_BYTES,
        "mutate_depth": 2,
        "rss_limit_mb": MAX_MEMORY_MB,
        "timeout": MAX_SECONDS,
        "artifact_prefix": f"{folder}/",
    }
    flags = [f"-{flag}={value}" for flag, value in options.items()]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], test, custom_mutator=change)
    atheris.Fuzz()


def keep(folder, case, data, error):
    """Save the first input that fails in each way, and let the run go on."""
    where = "harness"
    for frame, line in traceback.walk_tb(error.__traceback__):
        if (module := frame.f_globals.get("__name__", "")).partition(".")[0] in PROJECT:
            where = f"{module}-{line}"
    stem = f"{case}-{type(error).__name__}-{where}"
    if not (report := folder / f"{stem}.txt").exists():
        (folder / f"{stem}.input").write_bytes(data)
        report.write_text("".join(traceback.format_exception(error)), errors="backslashreplace")


if __name__ == "__main__":
    sys.exit(main())
