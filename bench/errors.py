"""Errors that the command line prints as one line."""


class BenchError(Exception):
    """A benchmark cannot go on. The message gives the cause and the remedy."""

    exit_code = 1


class UsageError(BenchError):
    """The options or input files are wrong."""

    exit_code = 2
