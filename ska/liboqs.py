"""Import liboqs-python without its side effects.

If it finds no native library, importing it clones and builds one, and exits the process when that
fails. It also logs to standard output. So nothing else in the project imports `oqs`.
"""

import ctypes
import ctypes.util
import functools
import importlib
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from ska.errors import ConfigError

_GET_LIBRARY = (
    "Install liboqs 0.16 as a shared library (https://github.com/open-quantum-safe/liboqs), and "
    "set OQS_INSTALL_PATH to its prefix if that is not a system one; see docs/reference/schemes.md."
)


@functools.cache
def load() -> ModuleType:
    """Return the `oqs` module, or raise `ConfigError` saying how to get it."""
    if importlib.util.find_spec("oqs") is None:
        raise ConfigError(
            f'liboqs-python is not installed. Run `pip install ".[oqs]"` in a clone. {_GET_LIBRARY}'
        )
    if not any(map(_loads, _candidates())):
        raise ConfigError(f"the liboqs library was not found. {_GET_LIBRARY}")
    logging.getLogger("oqs.oqs").addFilter(lambda _: False)
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module("oqs")
    except AttributeError as error:  # How ctypes reports a function that the library lacks.
        raise ConfigError(f"the installed liboqs is too old ({error}). {_GET_LIBRARY}") from None


def _candidates() -> Iterator[str]:
    """Name only places where liboqs-python looks too, the cheap ones first."""
    prefix = Path(os.environ.get("OQS_INSTALL_PATH", Path.home() / "_oqs")).absolute()
    file = "liboqs.dylib" if sys.platform == "darwin" else "liboqs.so"
    yield str(prefix / "lib" / file)
    yield str(prefix / "lib64" / file)
    if system := ctypes.util.find_library("oqs"):
        yield system


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
