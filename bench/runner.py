"""Carrying out a plan: each replicate in a fresh process, one after another.

Times differ from one process to the next by more than the runs inside one would suggest. So each
replicate starts its own servers and takes a share of every cell's runs. The result file is all
that passes between them, which is also what lets a run be resumed.
"""

import argparse
import fcntl
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench import experiments, machine, progress
from bench.errors import BenchError, UsageError, exit_status
from bench.net import Unavailable
from bench.plan import Plan
from bench.results import Results, check_writable
from bench.session import Session

_STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class ReplicateFailed(BenchError):
    """Its process has said why."""

    def __init__(self, status: int) -> None:
        super().__init__(f"a replicate's process was killed by signal {-status}" * (status < 0))
        self.exit_code = max(status, 1)


def check(plan: Plan, options: Sequence[argparse.Namespace]) -> None:
    for command in dict.fromkeys(sweep.command for sweep in plan.sweeps):
        if own := getattr(experiments.module(command), "check", None):
            pairs = zip(plan.sweeps, options, strict=True)
            own([args for sweep, args in pairs if sweep.command == command])


def begin(command: str, plan: Plan, output: Path | None, force: bool) -> Results:
    results = Results.start(command, output)
    check_writable(path := results.path)
    if path.exists() and path.stat().st_size and not force:
        raise UsageError(
            f"{path} exists. Name another file, go on with it by --resume {path}, or replace it "
            "with --force."
        )
    first, *others = map(vars, plan.options())
    shared = {k: v for k, v in first.items() if all(o.get(k, v) == v for o in others)}
    results.settings = {k: v for k, v in shared.items() if k not in ("sweep", "own_schemes")}
    results.plan = plan
    return results


def take_up(path: Path, force: bool) -> tuple[Results, Plan]:
    results = Results.load(path)
    if results.plan is None:
        raise UsageError(f"{path} is from bench 0.1, which kept no plan to resume. Run it anew.")
    if changes := ", ".join(machine.changes(results.machine, machine.describe())):
        if not force:
            raise UsageError(
                f"{path} was measured with another set-up ({changes}), so its cells would mix two. "
                "Run it anew, or add --force."
            )
        results.remarks.append(f"This run was resumed with another set-up: {changes}.")
    return results, results.plan


def carry_out(results: Results, plan: Plan) -> None:
    """Run what `results` lacks. Afterwards only the file is up to date."""
    results.status = "incomplete"
    pending = [n for n in range(plan.replicates) if _missing(results, plan, n)]
    with stops_unwind():
        for number in pending:
            # This process has measured nothing yet, so it is as fresh as any.
            if number == pending[0]:
                _replicate(results, plan, number)
            else:
                _spawn(results.path, number)
        whole = Results.load(results.path) if pending[1:] else results
        whole.status = "complete"
        if not whole.is_empty:
            whole.save()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep a second run off the file. Each save replaces it, so the lock is on a file beside it."""
    check_writable(path)
    target = path.resolve()
    if not target.parent.is_dir():
        yield
        return
    lock = target.with_name(f".{target.name}.lock")
    with lock.open("a") as held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another run is writing {path}. Wait, or name another file."
            ) from None
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _missing(results: Results, plan: Plan, number: int) -> dict[int, argparse.Namespace]:
    return {
        index: args
        for index, args in enumerate(plan.options())
        if [number, index] not in results.finished
        and number < (getattr(args, "runs", None) or plan.replicates)
    }


def _replicate(results: Results, plan: Plan, number: int) -> None:
    try:
        for index, args in _missing(results, plan, number).items():
            sweep = plan.sweeps[index]
            session = Session(results, number, plan.replicates, sweep.name)
            left_out = f"The sweep “{sweep.name or sweep.command}” is left out: "
            results.remarks = [each for each in results.remarks if not each.startswith(left_out)]
            try:
                experiments.module(sweep.command).run(args, session)
            except Unavailable as error:
                if not sweep.optional:
                    raise
                results.remarks.append(left_out + str(error))
                if number == 0:
                    progress.note(results.remarks[-1])
            else:
                if not session.skipped_any:
                    results.finished.append([number, index])
    except BaseException:
        # With nothing measured, the file that --force would replace is worth more.
        if not results.is_empty:
            results.save()
        raise
    if plan.replicates > 1 or not results.is_empty:
        results.save()


def _spawn(path: Path, number: int) -> None:
    command = sys.executable, "-Pm", "bench.runner", str(path.absolute()), str(number)
    # Leaving the block closes the child's input, which stops it, and waits for it.
    with subprocess.Popen(command, stdin=subprocess.PIPE) as child:
        try:
            status = child.wait()
        except KeyboardInterrupt:
            child.communicate()
            raise
    if status:
        raise ReplicateFailed(status)


@contextmanager
def stops_unwind() -> Iterator[None]:
    """Treat the first stop signal as Ctrl-C, so that servers stop and results are kept."""

    def unwind(*_: object) -> None:
        # Both the terminal and the parent may ask, and the second would cut the cleaning short.
        for number in before:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    heeded = (number for number in _STOPS if signal.getsignal(number) is not signal.SIG_IGN)
    before = {number: signal.signal(number, unwind) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stop_with_parent() -> None:
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _child() -> None:
    with stops_unwind():
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        results = Results.load(Path(sys.argv[1]))
        if results.plan:
            _replicate(results, results.plan, int(sys.argv[2]))


if __name__ == "__main__":
    sys.exit(exit_status(_child, interrupted=""))
