"""Errors that the command line prints as one line."""

import signal
import sys
from collections.abc import Callable

from ska.errors import SkaError

KIT = {"jinja2", "matplotlib", "numba", "numpy", "psutil", "rich", "scipy"}
INTERRUPTED = 128 + signal.SIGINT


class BenchError(Exception):
    """A benchmark cannot go on. The message gives the cause and the remedy."""

    exit_code = 1


class UsageError(BenchError):
    """The options or input files are wrong."""

    exit_code = 2


def exit_status(work: Callable[[], object], interrupted: str = "interrupted") -> int:
    """Do `work`, and say on standard error why it failed, if it did."""
    try:
        work()
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in KIT:
            raise
        status, cause = 1, f'{error.name} is missing. In a clone of SKA, run: pip install ".[kit]"'
    except BenchError as error:
        status, cause = error.exit_code, str(error)
    except (SkaError, OSError) as error:
        status, cause = 1, str(error)
    except KeyboardInterrupt:
        status, cause = INTERRUPTED, interrupted
    else:
        return 0
    if cause:
        print(f"bench: {cause}", file=sys.stderr)
    return status
