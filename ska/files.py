"""Private files that are on disk, whole, by the time a function returns."""

import fcntl
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from ska.errors import StorageError

StrPath = str | os.PathLike[str]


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
    try:
        _write(path, data, os.O_EXCL)
        _sync_parent(path)
    except FileExistsError:
        raise StorageError(f"{path} already exists; move it away or choose another name") from None
    except OSError as error:
        raise failure("write", path, error) from None


def give_to_owner(path: StrPath) -> None:
    """Leave what root has made in another user's directory usable by that user."""
    if os.geteuid() == 0:
        owner = os.stat(os.path.dirname(os.path.abspath(path)))
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


class Locked:
    """A directory under a lock that spans threads and processes, and ends with its holder."""

    def __init__(self, path: StrPath, *, wait: bool = True) -> None:
        """Without `wait`, raise `BlockingIOError` if the lock is taken."""
        self.path = path
        try:
            self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise failure("open", path, error) from None
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BaseException:
            os.close(self._fd)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Closing alone would leave the lock with any child that was forked meanwhile.
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        os.close(self._fd)

    def has(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self._fd)

    def names(self) -> list[str]:
        return os.listdir(self.path)

    def read(self, name: str) -> bytes | None:
        try:
            with open(os.open(name, os.O_RDONLY, dir_fd=self._fd), "rb", buffering=0) as file:
                return file.read()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise failure("read", os.path.join(self.path, name), error) from None

    def replace(self, files: Mapping[str, bytes]) -> None:
        """Replace each file atomically. A crash may fall between two of them."""
        try:
            for name, data in files.items():
                # One name for all drafts: what a crash leaves is gone with the next write.
                _write(".draft", data, os.O_TRUNC, self._fd)
                os.replace(".draft", name, src_dir_fd=self._fd, dst_dir_fd=self._fd)
            os.fsync(self._fd)
        except OSError as error:
            raise failure("write to", self.path, error) from None

    def remove(self, *names: str) -> None:
        try:
            for name in names:
                os.unlink(name, dir_fd=self._fd)
            os.fsync(self._fd)
        except OSError as error:
            raise failure("write to", self.path, error) from None


def _write(path: StrPath, data: bytes, flag: int, directory: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | flag, 0o600, dir_fd=directory)
    try:
        # One `sudo ska ...` must not lock the directory's owner out.
        if directory is not None and os.geteuid() == 0 and (owner := os.fstat(directory)).st_uid:
            os.fchown(fd, owner.st_uid, owner.st_gid)
        while data:
            data = data[os.write(fd, data) :]
        os.fsync(fd)
    except OSError:
        with suppress(OSError):
            os.unlink(path, dir_fd=directory)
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
