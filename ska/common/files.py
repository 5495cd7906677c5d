"""Private files that are on disk, whole, by the time a function returns."""

import fcntl
import os
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BufferedWriter
from typing import Self

from ska.errors import StorageError, Unavailable

StrPath = str | os.PathLike[str]

LOCK_SECONDS = 30.0
DRAFT = ".draft"
_PROBE_BYTES = 256 * 1024
_held: set[str] = set()


class LockHeld(Unavailable):
    """Another thread or process kept a lock for longer than the caller would wait."""


def failure(action: str, path: StrPath, error: OSError) -> StorageError:
    return StorageError(
        f"cannot {action} {path}: {error.strerror}; check the path, its permissions and free space"
    )


def make_directory(*paths: StrPath) -> None:
    """Make each private directory, and its parents, unless it exists."""
    try:
        for path in paths:
            os.makedirs(path, 0o700, exist_ok=True)
        for path in paths:
            _sync_parent(path)
    except OSError as error:
        raise failure("create", path, error) from None


def create(path: StrPath, data: bytes) -> None:
    """Write a new file. An existing one is never overwritten."""
    with creating(path) as file:
        file.write(data)


@contextmanager
def creating(path: StrPath) -> Iterator[BufferedWriter]:
    """Yield a new file, which appears whole or not at all."""
    _check_absent(path)
    folder, name = os.path.split(os.path.abspath(path))
    # A fixed name, so that a rerun takes over what `kill -9` left.
    draft = os.path.join(folder, f".{name[:48]}.{zlib.crc32(os.fsencode(name)):08x}.draft")
    try:
        with open(_claim(draft), "wb") as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                _check_absent(path)
                os.rename(draft, path)
            except BaseException:
                os.unlink(draft)
                raise
        sync_directory(folder)
    except OSError as error:
        raise failure("write", path, error) from None


def replace(path: StrPath, data: bytes, draft: str) -> None:
    """For a file with one writer. `draft` is a fixed path beside it, which a rerun takes over."""
    folder, name = os.path.split(os.path.abspath(path))
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _replace(name, data, draft, fd)
            os.fsync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        raise failure("write", path, error) from None


def _check_absent(path: StrPath) -> None:
    if os.path.lexists(path):
        raise StorageError(f"{path} already exists; move it away or choose another name")


def _claim(draft: str) -> int:
    """Return a new private file, locked, so that a second writer does not take it for a remnant."""
    with suppress(FileNotFoundError), open(os.open(draft, os.O_NOFOLLOW | os.O_NONBLOCK)) as left:
        _lock(left.fileno(), draft, 0)
        os.unlink(draft)
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    fcntl.flock(fd, fcntl.LOCK_EX)
    return fd


def probe(directory: StrPath) -> None:
    """Raise `StorageError` unless the directory can take a write now. It leaves no file."""
    import tempfile

    try:
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, _PROBE_BYTES)
    except OSError as error:
        raise failure("write to", directory, error) from None


def give_to_owner(path: StrPath) -> None:
    """Leave what root has made in another user's directory usable by that user."""
    if os.geteuid() == 0:
        owner = os.stat(os.path.dirname(os.path.abspath(path)))
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def held_here(path: StrPath) -> bool:
    """Whether a thread of this process holds the directory's lock."""
    return os.fspath(path) in _held


class Locked:
    """A directory under a lock that spans threads and processes, and ends with its holder."""

    def __init__(self, path: StrPath, patience: float = LOCK_SECONDS) -> None:
        """Raise `LockHeld` if the lock is not free within `patience` seconds."""
        self.path = path
        try:
            self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise failure("open", path, error) from None
        try:
            _lock(self._fd, path, patience)
        except BaseException:
            os.close(self._fd)
            raise
        _held.add(os.fspath(path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _held.discard(os.fspath(self.path))
        # Closing alone would leave the lock with any child that was forked meanwhile.
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        os.close(self._fd)

    def has(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self._fd)

    def names(self) -> list[str]:
        return os.listdir(self.path)

    def read(self, name: str, most: int | None = None) -> bytes | None:
        try:
            fd = os.open(name, os.O_RDONLY, dir_fd=self._fd)
            try:
                if most is not None:
                    return os.read(fd, most)
                with open(fd, "rb", buffering=0, closefd=False) as file:
                    return file.read()
            finally:
                os.close(fd)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise failure("read", os.path.join(self.path, name), error) from None

    def replace(self, files: Mapping[str, bytes]) -> None:
        """Replace each file atomically. A crash may fall between two of them."""
        try:
            for name, data in files.items():
                # One name for all drafts: what a crash leaves is gone with the next write.
                _replace(name, data, DRAFT, self._fd)
            os.fsync(self._fd)
        except OSError as error:
            raise failure("write to", self.path, error) from None

    def take(self, name: str, source: Locked) -> None:
        """Move a file here from another directory."""
        try:
            os.replace(name, name, src_dir_fd=source._fd, dst_dir_fd=self._fd)
        except OSError as error:
            raise failure("write to", self.path, error) from None
        self.sync()
        source.sync()

    def remove(self, *names: str) -> None:
        try:
            # A draft that a crash left may be a copy of one of them.
            for name in dict.fromkeys((*names, *filter(self.has, [DRAFT]))):
                os.unlink(name, dir_fd=self._fd)
            os.fsync(self._fd)
        except OSError as error:
            raise failure("write to", self.path, error) from None

    def sync(self) -> None:
        """Put the directory's names on disk, with no draft among them."""
        self.remove()


def _lock(fd: int, path: StrPath, patience: float) -> None:
    """Poll, as the kernel's own wait has no bound. The pauses grow with the wait."""
    start = time.monotonic()
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if (waited := time.monotonic() - start) >= patience:
            raise LockHeld(
                f"another command is using {path}, and may be stopped, as by Ctrl-Z; "
                "let it finish or end it, then try again"
            )
        time.sleep(min(waited / 8, 0.005))


def _replace(name: str, data: bytes, draft: str, directory: int) -> None:
    # A draft that is already there may have another owner or mode.
    with suppress(FileNotFoundError):
        os.unlink(draft, dir_fd=directory)
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
    try:
        # One `sudo ska ...` must not lock the directory's owner out.
        if os.geteuid() == 0 and (owner := os.fstat(directory)).st_uid:
            os.fchown(fd, owner.st_uid, owner.st_gid)
        while data:
            data = data[os.write(fd, data) :]
        os.fsync(fd)
        os.replace(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
    except OSError:
        with suppress(OSError):
            os.unlink(draft, dir_fd=directory)
        raise
    finally:
        os.close(fd)


def _sync_parent(path: StrPath) -> None:
    sync_directory(os.path.dirname(os.path.abspath(path)))


def sync_directory(path: StrPath) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
