"""Reading a TOML file of settings into a typed `Section`, with every mistake named.

No message quotes a value, which may be a secret that was pasted in the wrong place.
"""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, ClassVar, NoReturn, get_args, get_origin

import msgspec
from msgspec import Meta

from ska.errors import ConfigError, InputError

MAX_BYTES = 1024 * 1024
# What mail and the clipboard make of spaces and quotes.
PLAIN = {0xA0: " ", 0x200B: "", 0x201C: '"', 0x201D: '"'}

_FORMS: dict[object, str] = {
    int: "a whole number",
    bool: "true or false",
    str: "text in quotes",
    Path: "text in quotes, on one line",
    tuple: 'a list, such as ["...", "..."]',
}


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A file, or a table in one. `__post_init__` may raise `ConfigError` for a rule of its own.

    `Meta(description=...)` on a field says in words what it must be. A `Path` starts from the
    file's folder.
    """

    newest: ClassVar[int] = 1
    """The highest `format` that a file may state."""


Texts = Annotated[
    tuple[str, ...], Meta(min_length=1, description='a list of one or more texts, such as ["..."]')
]


def between(least: int, most: int) -> Meta:
    return Meta(ge=least, le=most, description=f"a whole number from {least} to {most}")


def load[S: Section](path: Path, kind: type[S]) -> S:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(
                f"{path} is over {MAX_BYTES >> 20} MiB; check that it is the right file"
            )
        data = tomllib.loads(path.read_text("utf-8-sig").translate(PLAIN))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check its permissions") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8; save it again in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}; correct it") from None
    try:
        return convert(data, kind, path.absolute().parent)
    except (ConfigError, InputError) as error:
        raise ConfigError(f"in {path}, {error}") from None


def convert[S: Section](data: dict[str, Any], kind: type[S], folder: Path) -> S:
    defaults = {each.encode_name: each.default for each in msgspec.structs.fields(kind)}
    # First, as a later format may have settings that this one lacks.
    if "format" in defaults and data.get("format", 1) not in range(1, kind.newest + 1):
        raise ConfigError(
            f"the format is not a number up to {kind.newest}; correct it, or update SKA"
        )
    try:
        return _convert(data, kind, folder)
    except msgspec.ValidationError:
        _blame(data, kind, "", list(defaults))


def _convert[S: Section](value: object, kind: type[S], folder: Path) -> S:
    def read_path(_: type, text: object) -> Path:
        if not (isinstance(text, str) and text.strip() and text.isprintable()):
            raise ValueError
        return folder / os.path.expanduser(text)

    return msgspec.convert(value, kind, dec_hook=read_path)


def _blame(value: object, kind: Any, where: str, top: list[str]) -> NoReturn:
    """Name the first part of `value` that does not fit `kind`."""
    form = None
    if get_origin(kind) is Annotated:
        kind, meta = get_args(kind)
        form = meta.description
    choices = [kind] if get_origin(kind) in (dict, tuple) else list(get_args(kind)) or [kind]
    parts: dict[str, Any] = {}
    for choice in choices if isinstance(value, dict) else ():
        if get_origin(choice) is dict:
            parts = dict.fromkeys(value, get_args(choice)[1])  # type: ignore[call-overload]
        elif isinstance(choice, type) and issubclass(choice, Section):
            parts = _check_names(value, choice, where, top)  # type: ignore[arg-type]
    for name, part in parts.items():
        try:
            _convert(value[name], part, Path())  # type: ignore[index]
        except msgspec.ValidationError:
            _blame(value[name], part, f"{where}.{name[:80]}".lstrip("."), top)  # type: ignore[index]
    form = form or _FORMS.get(get_origin(choices[0]) or choices[0], "a section")
    raise ConfigError(f"{where} must be {form}; correct it")


def _check_names(
    table: dict[str, Any], kind: type[Section], where: str, top: list[str]
) -> dict[str, Any]:
    """Return the type of each setting that the table has."""
    import difflib

    fields = {each.encode_name: each for each in msgspec.structs.fields(kind)}
    place = f" of [{where}]" if where else ""
    for name in table.keys() - fields.keys():
        close = difflib.get_close_matches(name.lower(), fields, n=1)
        advice = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(fields)}"
        if name in top:
            advice = "move it above the first [section]"
        raise ConfigError(f"{name[:80]!r} is not a setting{place}; {advice}")
    for name, field in fields.items():
        if field.required and name not in table:
            raise ConfigError(f"the setting {name}{place} is missing; add {name} = ...")
    return {name: fields[name].type for name in table}
