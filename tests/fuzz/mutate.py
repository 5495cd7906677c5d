"""Changes that keep the framing of JSON, TOML and the protocol's fields, and so get past it."""

import json
import re
from contextlib import suppress

from ska.errors import Malformed
from ska.protocol.encoding import join, split

_NUMBERS = 0, 1, -1, 0.5, 2**32, 2**63, 10**400, 1e308, 5e-324, float("inf"), float("nan")
_TEXTS = "", "x", "\0", "é", "\ud800", "AAAA", "../x", "x" * 300
_JSON = None, True, False, [], {}, [[]], [None], ["x"], {"x": {}}, *_NUMBERS, *_TEXTS
_TOML = (
    *(b"true", b"-1", b"0.5", b"inf", b"nan", b"1979-05-27", b"0x" + b"f" * 4000),
    *(b"[]", b"[[]]", b"[1]", b"{}", b"{a.b = 1}", b'""', b'"\\u0000"', b'["\\u00e9"]'),
)
_SETTING = re.compile(rb"(?m)^(?:# )?([\w.\"]+ = )(.*)")
_NESTING = 2000


def mutate(data, random, blindly):
    """`blindly` is the fuzzer's own change to a string of bytes."""
    if random.random() < 0.25:
        return blindly(data)
    with suppress(ValueError, RecursionError):
        mark = "deeply nested"
        changed = json.dumps(_json(json.loads(data), random, blindly, (*_JSON, mark)))
        return changed.replace(f'"{mark}"', "[" * _NESTING + "]" * _NESTING).encode()
    if settings := list(_SETTING.finditer(data)):
        found = random.choice(settings)
        value = random.choice(_TOML) if random.random() < 0.4 else blindly(found[2])
        return data[: found.start()] + found[1] + value + data[found.end() :]
    return _fields(data, random, blindly)


def _json(value, random, blindly, others):
    if value and isinstance(value, dict | list) and random.random() < 0.9:
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if (luck := random.random()) < 0.9:
            value[key] = _json(value[key], random, blindly, others)
        elif luck < 0.95:
            del value[key]
        elif isinstance(value, dict):
            value[random.choice(_TEXTS)] = value[key]
        else:
            value.append(value[key])
        return value
    if isinstance(value, str) and random.random() < 0.5:
        return blindly(value.encode(errors="replace")).decode("latin-1")
    return random.choice(others)


def _fields(data, random, blindly):
    try:
        fields = split(data)
    except Malformed:
        fields = []
    if not fields:
        return random.choice([b"", bytes(len(data)), b"\xff" * len(data), *[blindly(data)] * 9])
    at = random.randrange(len(fields))
    if random.random() < 0.9:
        fields[at] = (
            _fields(fields[at], random, blindly) if any(fields[at]) else blindly(fields[at])
        )
    else:
        fields[at : at + 1] = [fields[at]] * random.choice([0, 2])
    return join(*fields)
