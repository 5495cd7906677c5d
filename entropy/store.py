"""Data that may be too large for memory, read by slices as if it were `bytes`."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

PIECE = 1 << 20
IN_MEMORY = 16 << 20


class Data(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> bytes: ...


class StorageError(Exception):
    """The input or the temporary folder failed in the middle of the work."""


def pieces(data: Data, size: int = PIECE) -> Iterator[bytes]:
    return (data[start : start + size] for start in range(0, len(data), size))


class File:
    """The next `size` bytes of an open file. Any thread may read them."""

    def __init__(
        self,
        descriptor: int,
        size: int,
        start: int = 0,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        self.progress = progress  # Told how far into the file each read is.
        self._descriptor, self._size, self._start = os.dup(descriptor), size, start
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        size = max(0, stop - start)
        try:
            found = os.pread(self._descriptor, size, self._start + start)
        except OSError as error:
            raise StorageError(f"cannot read the input: {error.strerror}") from None
        if len(found) < size:
            raise StorageError("the input shrank while it was scored; wait until it is complete")
        if self.progress and size >= PIECE:
            self.progress(stop / self._size)
        return found


class Spool:
    """Collects bytes: in memory while they are few, and then in a nameless temporary file.

    They may be keys, so the file is encrypted under a key that only this process ever holds.
    """

    def __init__(self) -> None:
        self._held = bytearray()
        self._file: _Encrypted | None = None

    def __len__(self) -> int:
        return len(self._held) + len(self._file or b"")

    def write(self, data: bytes) -> None:
        self._held += data
        if len(self._held) > (0 if self._file else IN_MEMORY):
            self._file = self._file or _Encrypted()
            self._file.append(self._held)
            self._held = bytearray()

    def finish(self) -> Data:
        return self._file or bytes(self._held)


class _Encrypted:
    def __init__(self) -> None:
        self._key, self._size = os.urandom(32), 0
        self._descriptor = -1

    def __len__(self) -> int:
        return self._size

    def append(self, data: bytearray) -> None:
        try:
            if self._descriptor < 0:
                with tempfile.TemporaryFile() as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            with open(self._descriptor, "ab", closefd=False) as file:
                file.write(self._mask(data, self._size))
        except OSError as error:
            raise _no_room(error) from None
        self._size += len(data)

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        return self._mask(os.pread(self._descriptor, max(0, stop - start), start), start)

    def _mask(self, data: bytes | bytearray, offset: int) -> bytes:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        cipher = Cipher(algorithms.AES(self._key), modes.CTR((offset // 16).to_bytes(16)))
        stream = cipher.encryptor()
        stream.update(bytes(offset % 16))
        return stream.update(data)


def _no_room(error: OSError) -> StorageError:
    return StorageError(
        f"cannot write a temporary file: {error.strerror}; "
        "set TMPDIR to a folder with room for three times the input"
    )
