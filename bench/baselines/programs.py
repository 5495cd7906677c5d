"""Finding and running the programs that the baselines consist of."""

import os
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from bench.errors import BenchError

START_SECONDS = 30


class ProgramError(BenchError):
    """A program failed, or did not do the work that it was timed for."""


class MissingError(BenchError):
    """A baseline cannot run on this machine. The message says what it lacks."""


def locate(program: str | Path) -> str:
    # Debian leaves /usr/sbin, where the KDC lives, out of an ordinary user's PATH.
    found = shutil.which(program) or shutil.which(program, path="/usr/sbin")
    if found is None:
        raise MissingError(f"{program} is not on the PATH")
    return found


def own_script(name: str) -> str:
    """One of SKA's commands, as installed with this Python."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or locate(name)


def require(programs: Sequence[str], remedy: str) -> None:
    try:
        for program in programs:
            locate(program)
    except MissingError as error:
        raise MissingError(f"{error}; {remedy}") from None


def run(
    command: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: bytes = b"",
) -> bytes:
    """Run a program to its end and return what it printed."""
    name = os.path.basename(command[0])
    # No time limit: with one, Python polls for the exit, which adds to the time measured.
    words = [locate(command[0]), *command[1:]]
    done = subprocess.run(words, input=stdin, capture_output=True, env=env, cwd=cwd, check=False)
    if done.returncode:
        reason = " ".join((done.stderr or done.stdout).decode(errors="replace").split())
        raise ProgramError(f"{name} exited with status {done.returncode}: {reason[-300:]}")
    return done.stdout


def once_started(server: subprocess.Popen[bytes], attempt: Callable[[], object]) -> None:
    """Repeat `attempt` until it works, for as long as `server` may still be starting."""
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            attempt()
        except ProgramError:
            if server.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.05)
        else:
            return
