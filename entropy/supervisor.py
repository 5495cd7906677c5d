"""Run the command in a child process, so that no crash can be taken for a verdict.

When memory runs out, NumPy's BLAS exits with status 1, which here means `fail`. LLVM aborts,
and the kernel kills. Python sees none of these, but a parent process sees them all.
"""

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

ERROR = 2
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REMEDY = "so there is no verdict; scoring needs about 500 MB, and more address space than that"
_SIGNS_OF_NO_MEMORY = (
    "MemoryError",
    "Cannot allocate memory",
    "failed to map segment",
    "cannot map zero-fill pages",
    "can't start new thread",
)


def complain(message: str, status: int = ERROR) -> int:
    print(f"entropy: {message}", file=sys.stderr)
    return status


def supervise(work: Callable[[], int]) -> int:
    """Return the status that `work` returns, or `ERROR` if it never does."""
    # A status counts only if the child wrote it down.
    ours, theirs = socket.socketpair()
    try:
        child = os.fork()
    except OSError as error:
        return complain(f"cannot start a process: {error.strerror}")
    if not child:
        ours.close()
        _run(work, theirs)
    theirs.close()
    for stop in _STOPS:
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, lambda number, _: os.kill(child, number))
    with ours:
        status = ours.recv(1)
        if status:
            for stop in _STOPS:
                signal.signal(stop, signal.SIG_IGN)
        ending = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status:
        return status[0]
    how = f"signal {-ending}" if ending < 0 else f"status {ending}"
    return complain(f"the work ended with {how}, as it does when memory runs out, {_REMEDY}")


def _run(work: Callable[[], int], parent: socket.socket) -> NoReturn:
    def interrupt(*_: object) -> None:
        # A terminal signals both processes, and the second signal must not cut clean-up short.
        for stop in _STOPS:
            signal.signal(stop, signal.SIG_IGN)
        raise KeyboardInterrupt

    def stop_with_parent() -> None:
        parent.recv(1)
        os.kill(os.getpid(), signal.SIGTERM)

    try:
        try:
            for stop in _STOPS:
                if signal.getsignal(stop) != signal.SIG_IGN:
                    signal.signal(stop, interrupt)
            threading.Thread(target=stop_with_parent, daemon=True).start()
            status = work()
            sys.stdout.flush()
        except KeyboardInterrupt:
            status = complain("interrupted", 128 + signal.SIGINT)
        except BrokenPipeError:
            status = 128 + signal.SIGPIPE
        except Exception as error:
            status = complain(_cause(error))
        with suppress(OSError):
            parent.send(bytes([status]))
    finally:
        os._exit(ERROR)


def _cause(error: BaseException) -> str:
    """Libraries that cannot get memory say so in many ways."""
    chain = "".join(traceback.format_exception(error))
    if any(sign in chain for sign in _SIGNS_OF_NO_MEMORY):
        return f"out of memory, {_REMEDY}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}, so there is no report"
    # The message of an unforeseen error could quote a key.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__} at {frame.filename}:{frame.lineno}, so there is no verdict; "
        "unless memory is short, report this bug"
    )
