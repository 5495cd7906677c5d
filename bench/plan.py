"""What a run is to measure. It is kept in the result file, so that any process can take it up."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Self

from bench import experiments
from bench.errors import UsageError

REPLICATES = 5


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def parser_for(command: str) -> Parser:
    parser = Parser(prog=f"bench {command}", add_help=False, allow_abbrev=False)
    experiments.module(command).add_options(parser)
    return parser


@dataclass
class Sweep:
    """One command with its options: a cell for every combination of their values."""

    command: str
    name: str | None = None
    words: list[str] = field(default_factory=list)
    """The options that an experiment file gives it."""
    optional: bool = False
    """Whether the run goes on without it where no network can be emulated."""


@dataclass
class Study:
    """What an experiment file says about itself."""

    title: str
    citation: str = ""
    published: str = ""
    differences: list[str] = field(default_factory=list)


@dataclass
class Plan:
    sweeps: list[Sweep]
    replicates: int = REPLICATES
    overrides: list[str] = field(default_factory=list)
    """The options of the command line. Each goes to every sweep that has such an option."""
    study: Study | None = None
    quick: bool = False
    schemes: dict[str, Any] = field(default_factory=dict)
    """The user's own, as in `ska.toml`."""
    file_folder: str = field(default=".", compare=False)
    working_folder: str = field(default=".", compare=False)
    """Where the relative paths of the file, and of the command line, start."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        plan = cls(**stored)
        plan.sweeps = [Sweep(**sweep) for sweep in stored["sweeps"]]
        plan.study = stored["study"] and Study(**stored["study"])
        return plan

    def options(self) -> list[argparse.Namespace]:
        """Each sweep's options, with `sweep`, `replicates` and `own_schemes` added."""
        found, unused = [], list(self.overrides)
        for sweep in self.sweeps:
            parser = parser_for(sweep.command)
            args = parser.parse_args(sweep.words)
            _anchor(args, self.file_folder)
            unknown = parser.parse_known_args(self.overrides, args)[1]
            _anchor(args, self.working_folder)
            unused = [word for word in unused if word in unknown]
            args.sweep, args.replicates, args.own_schemes = (
                sweep.name,
                self.replicates,
                self.schemes,
            )
            found.append(args)
        if unused:
            parser.error(f"unrecognized arguments: {' '.join(unused)}")
        return found


def _anchor(args: argparse.Namespace, folder: str) -> None:
    def anchored(value: Any) -> Any:
        return Path(folder, value) if isinstance(value, Path) else value

    for name, value in vars(args).items():
        if isinstance(value, list) and any(isinstance(item, Path) for item in value):
            setattr(args, name, list(map(anchored, value)))
        else:
            setattr(args, name, anchored(value))
