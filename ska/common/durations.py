"""Lengths of time as users write them."""

import re

from ska.errors import ConfigError

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def read_duration(value: object, what: str) -> int:
    text = "" if isinstance(value, int) and value.bit_length() > 64 else str(value)
    match = re.fullmatch(r"([0-9]{1,9})\s*([smhd]?)", text.strip())
    if not match or not int(match[1]):
        raise ConfigError(f'{what} must be a time of 1 s or more; write it as 90, "2m" or "30d"')
    return int(match[1]) * _UNITS[match[2]]
