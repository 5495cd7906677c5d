"""Run a loop in Python when the input is short, and compiled by Numba when it is not.

Loading Numba takes longer than interpreting a few thousand bits, so one key never loads it.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, cast

import numpy as np

INTERPRET_UP_TO_BITS = 20_000
_lock = threading.Lock()


class Kernel[**P, R]:
    """A function of integers and integer arrays that only indexes and does arithmetic.

    Callers allocate every array: each NumPy call in a kernel would add to its compile time.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        self._function: Callable[..., R] = function
        self._compiled: Callable[P, R] | None = None

    def for_bits(self, bits: int) -> Callable[P, R]:
        """Return the quicker form of the function for an input of this many bits."""
        if self._compiled is None and bits <= INTERPRET_UP_TO_BITS:
            return self._interpret
        with _lock:
            if self._compiled is None:
                self._compiled = self._compile()
            return self._compiled

    def _interpret(self, *args: Any, **_: Any) -> R:
        # A memoryview yields Python integers, which are quicker than NumPy's and do not wrap.
        return self._function(*(a.data if isinstance(a, np.ndarray) else a for a in args))

    def _compile(self) -> Callable[P, R]:
        import numba

        # Kernels allocate nothing, so they need no reference counting.
        options: dict[str, Any] = {"nogil": True, "_nrt": False}
        compiled: Any = numba.njit(**options)(self._function)
        # Numba refuses to cache when neither the package nor the home is writable. Before it
        # reads its cache it loads its whole compiler and SciPy, which takes a third of the
        # time of a 1 MB report. Kernels need neither, so go round that while Numba allows it.
        with contextlib.suppress(RuntimeError, AttributeError):
            compiled.enable_caching()
            compiled._cache.load_overload = compiled._cache._load_overload
        return cast("Callable[P, R]", compiled)
