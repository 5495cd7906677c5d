"""Where the soak keeps things: small disks that can fill, and stores that can go back in time."""

import errno
import os
import sqlite3
import subprocess
from contextlib import ExitStack, closing, contextmanager

from ska.common import files
from ska.server.store import sqlite
from tests.harness.services import Postgres, wait_for

_BLOCK = 4096
_DISK_BYTES = 64 << 20
_CAUGHT_UP = (
    "SELECT 1 FROM pg_stat_replication"
    " WHERE sync_state = 'sync' AND flush_lsn >= pg_current_wal_flush_lsn()"
)


class Disk:
    """A small ext4 in a file, mounted in the soak's own namespace. Its syncs reach that file."""

    def __init__(self, path, stack):
        self.path, image = path, path.with_suffix(".ext4")
        path.mkdir()
        with image.open("wb") as file:
            file.truncate(_DISK_BYTES)
        subprocess.run(["mkfs.ext4", "-q", "-b", str(_BLOCK), "-m", "0", image], check=True)
        subprocess.run(["mount", "-o", "loop", image, path], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", path], check=True)
        self._filler = path / "filler"

    def fill(self, spare_blocks=0):
        with self._filler.open("ab", buffering=0) as file:
            try:
                os.posix_fallocate(file.fileno(), 0, _DISK_BYTES)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
            if spare_blocks:
                file.truncate(max(self._filler.stat().st_size - _BLOCK * spare_blocks, 0))

    def free(self):
        self._filler.unlink()


@contextmanager
def sqlite_going_back(path):
    """Undo what the block writes to the store, as if a copy had been put back."""
    folder = path / sqlite.FOLDER
    with (
        closing(sqlite3.connect(folder / sqlite.FILE, timeout=files.LOCK_SECONDS)) as store,
        closing(sqlite3.connect(":memory:")) as copy,
    ):
        store.backup(copy)
        yield
        with files.Locked(folder):
            copy.backup(store)


class Cluster(ExitStack):
    """A PostgreSQL primary and its synchronous standby. `url` names both."""

    def __init__(self):
        super().__init__()
        self.primary = self.enter_context(Postgres())
        self.primary.set("wal_retrieve_retry_interval", "50ms")
        self._add_standby(None)
        port = self.primary.port
        self.url = self.primary.url.replace(f":{port}/", f":{port},127.0.0.1:{self._standby.port}/")

    def fail_over(self):
        """Crash the primary, promote the standby, and make a new standby in the old one's place."""
        old, self.primary = self.primary, self._standby
        old.discard()
        self.primary.start().sql("SELECT pg_promote()")
        self.primary.set("synchronous_standby_names", "")
        self._add_standby(old.port)

    @contextmanager
    def going_back(self):
        """Undo what the block writes, by promoting a standby that has missed it."""
        self.primary.set("synchronous_standby_names", "")
        self._standby.stop()
        yield
        self.fail_over()

    def _add_standby(self, port):
        self._standby = self.enter_context(Postgres(port, primary=self.primary))
        self.primary.set("synchronous_standby_names", "*")
        wait_for(lambda: self.primary.sql(_CAUGHT_UP), "the standby to catch up")
