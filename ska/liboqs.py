"""Import liboqs-python without its side effects, on the library that the user chose.

Left to itself, it prefers a system library to `OQS_INSTALL_PATH`. If it finds none, it clones and
builds one, and exits the process when that fails. It also logs to standard output. So nothing else
in the project imports `oqs`.
"""

import ctypes
import ctypes.util
import functools
import glob
import importlib
import importlib.util
import logging
import os
import sys
import sysconfig
import warnings
from types import ModuleType

from ska.errors import ConfigError

_VARIABLE = "OQS_INSTALL_PATH"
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
    file, library = _open()
    logging.getLogger("oqs.oqs").addFilter(lambda _: False)
    find = ctypes.util.find_library
    # Its first choice is what this function finds, and it has no setting for that.
    ctypes.util.find_library = lambda name: file if name in ("oqs", "liboqs") else find(name)
    try:
        with warnings.catch_warnings(action="ignore"):
            module = importlib.import_module("oqs")
    except AttributeError as error:  # How ctypes reports a function that the library lacks.
        raise ConfigError(f"the liboqs in {file} is too old ({error}). {_GET_LIBRARY}") from None
    finally:
        ctypes.util.find_library = find
    if os.environ.get(_VARIABLE) and module.native()._handle != library._handle:
        raise ConfigError(
            f"this program imported oqs on another library than {file}, which {_VARIABLE} names; "
            "import it after SKA has, or unset that variable"
        )
    return module


def _open() -> tuple[str, ctypes.CDLL]:
    """Never fall back from a library that was asked for, as versions differ under one name."""
    if named := os.environ.get(_VARIABLE):
        file, place = _under(named), f"under {named}, which {_VARIABLE} names"
    else:
        file = ctypes.util.find_library("oqs") or _under("~/_oqs")
        place = "among the system's, or under ~/_oqs"
    if not file:
        raise ConfigError(f"the liboqs library was not found {place}. {_GET_LIBRARY}")
    try:
        return file, ctypes.CDLL(file)
    except OSError as error:
        raise ConfigError(f"the liboqs library does not load ({error}). {_GET_LIBRARY}") from None


def _under(prefix: str) -> str | None:
    """A package for running programs, and not for building them, has only the numbered name."""
    root = os.path.abspath(os.path.expanduser(prefix))
    name = "liboqs*.dylib" if sys.platform == "darwin" else "liboqs.so*"
    for folder in ("lib", "lib64", f"lib/{sysconfig.get_config_var('MULTIARCH')}"):
        if found := glob.glob(f"{folder}/{name}", root_dir=root):
            return os.path.join(root, min(found))
    return None
