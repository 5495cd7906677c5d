"""Experiment files: a study as TOML, whose keys are the options of the commands that it runs."""

import difflib
from pathlib import Path
from typing import Annotated, Any

import msgspec

from bench.errors import UsageError
from bench.experiments import EXPERIMENTS
from bench.plan import REPLICATES, Plan, Study, Sweep, parser_for
from ska.common import settings
from ska.errors import SkaError
from ska.server.config import OwnScheme

MAX_REPLICATES = 1000
Options = dict[str, Any]
Replicates = Annotated[int, settings.between(1, MAX_REPLICATES)]
Sweeps = Annotated[
    tuple[Options, ...],
    msgspec.Meta(min_length=1, max_length=1000, description="1 to 1,000 tables headed [[sweep]]"),
]


class _SchemeFile(settings.Section, frozen=True, forbid_unknown_fields=False):
    schemes: dict[str, OwnScheme]


class _File(settings.Section, frozen=True):
    title: str = ""
    citation: str = ""
    published: str = ""
    differences: tuple[str, ...] = ()
    replicates: Replicates = REPLICATES
    quick_replicates: Replicates | None = None
    schemes: dict[str, OwnScheme] = msgspec.field(default_factory=dict)
    defaults: Options = msgspec.field(default_factory=dict)
    quick: Options = msgspec.field(default_factory=dict)
    sweep: Sweeps = msgspec.field(default_factory=lambda: ({},))


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("**/presets/*.toml"))}


def read(path: Path, command: str | None, quick: bool) -> Plan:
    """Plan the file's sweeps of `command`, or all of them."""
    file = _load(path, _File)
    try:
        sweeps = _sweeps(file, command, quick)
    except UsageError as error:
        raise UsageError(f"in {path}, {error}") from None
    return Plan(
        sweeps,
        (quick and file.quick_replicates) or file.replicates,
        study=Study(file.title or path.stem, file.citation, file.published, [*file.differences]),
        quick=quick,
        schemes=_plain(file.schemes),
        file_folder=str(path.absolute().parent),
    )


def read_schemes(path: Path) -> dict[str, Any]:
    """The schemes of an experiment file, or of a server's `ska.toml`."""
    return _plain(_load(path, _SchemeFile).schemes)


def _load[S: settings.Section](path: Path, kind: type[S]) -> S:
    if not path.is_file():
        raise UsageError(f"cannot read {path}: there is no such file")
    try:
        return settings.load(path, kind)
    except SkaError as error:
        raise UsageError(str(error)) from None


def _plain(schemes: dict[str, OwnScheme]) -> dict[str, Any]:
    return dict(msgspec.json.decode(msgspec.json.encode(schemes)))


def _sweeps(file: _File, command: str | None, quick: bool) -> list[Sweep]:
    defaults = dict(file.defaults)
    usual = _take(defaults, "command", str, command or "")
    sweeps = []
    known: dict[str, bool] = {}
    for number, table in enumerate(map(dict, file.sweep), 1):
        # Without names, two sweeps could be taken for the same cells.
        name = _take(table, "name", str, f"sweep {number}" if file.sweep[1:] else "")
        try:
            sweep = Sweep(_take(table, "command", str, usual).lower(), name or None)
            if sweep.command not in EXPERIMENTS:
                raise UsageError(f"set command to one of {', '.join(EXPERIMENTS)}")
            sweep.optional = _take(table, "optional", bool, False)
            left_out = table.get("quick") is False and not table.pop("quick")
            brief = _take(table, "quick", dict, {})
            known |= (flags := _flags(sweep.command))
            _only(table | brief, flags)
            layers = (defaults, table, file.quick, brief) if quick else (defaults, table)
            merged = {_flag(key): value for layer in layers for key, value in layer.items()}
            for key in filter(flags.__contains__, merged):
                sweep.words += _words(key, merged[key], takes_value=flags[key])
            parser_for(sweep.command).parse_args(sweep.words)
        except UsageError as error:
            raise UsageError(f"{name}: {error}" if name else str(error)) from None
        if command in (None, sweep.command) and not (quick and left_out):
            sweeps.append(sweep)
    _only(defaults | file.quick, known)
    if not sweeps:
        others = f" of `bench {command}`. Run the file with `bench study`." if command else "."
        raise UsageError(f"there is no{' quick' * quick} sweep{others}")
    return sweeps


def _take(table: Options, key: str, kind: type, default: Any) -> Any:
    if type(value := table.pop(key, default)) is not kind:
        forms = {str: "text in quotes", bool: "true or false", dict: "a table of options, or false"}
        raise UsageError(f"{key} must be {forms[kind]}")
    return value


def _flag(key: str) -> str:
    return key.replace("_", "-")


def _flags(command: str) -> dict[str, bool]:
    """The command's long options, and whether each takes a value."""
    return {
        flag[2:]: action.nargs != 0
        for action in parser_for(command)._actions
        for flag in action.option_strings
        if flag.startswith("--")
    }


def _only(table: dict[str, Any], flags: dict[str, Any]) -> None:
    for key in table:
        if _flag(key) not in flags:
            close = difflib.get_close_matches(key.lower(), flags, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"Use {', '.join(sorted(flags))}."
            raise UsageError(f"{key[:80]!r} is not an option here. {advice}")


def _words(flag: str, value: Any, takes_value: bool) -> list[str]:
    if not takes_value:
        if not isinstance(value, bool):
            raise UsageError(f"{flag} must be true or false")
        return [f"--{flag}"] * value
    items = value if isinstance(value, list) else [value]
    if not items or any(type(item) not in (str, int, float) for item in items):
        raise UsageError(f"{flag} must be a number, text in quotes, or a list of them")
    return [f"--{flag}={','.join(map(str, items))}"]
