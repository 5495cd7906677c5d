"""A key in a file, and a command that is told of each new one."""

import os
import shutil
import signal
import stat
import subprocess
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress

from ska.agent.links import uptime
from ska.agent.outputs.output import ONLY, Key, Output, Slot, Survey
from ska.agent.outputs.settings import File
from ska.common import files
from ska.errors import ConfigError, StorageError
from ska.protocol.crypto.secret import KEY_BYTES, Secret

COMMAND_SECONDS = 10
_MARK = "ska-owned"


class FileOutput(Output[File]):
    def __init__(self, settings: File) -> None:
        super().__init__(settings)
        self._key: Key | None = None
        self._command: subprocess.Popen[bytes] | None = None
        self._began = self._retry_at = 0.0
        self._told: tuple[Key, tuple[str, ...]] | None = None
        """What the command was last started for, unless that has failed."""
        self._problem = ""

    def check(self) -> None:
        path, run = self.settings.path, self.settings.run
        files.probe(os.path.dirname(path))
        self._refuse_foreign()
        if run and not shutil.which(run[0]):
            raise ConfigError(f"cannot find the program {run[0]}; give its full path in run")

    def survey(self) -> Survey:
        self._reap()
        held = self._key.secret if self._key and self._is_whole(self._key) else None
        if held and not self._command and uptime() >= self._retry_at:
            self._start()
        done = not self._command and self._told == (self._key, self.settings.run)
        return Survey({ONLY: Slot(held, done, None, self._problem)}, self.settings.name)

    def install(self, keys: Mapping[bytes, Key]) -> None:
        key, path = keys[ONLY], self.settings.path
        try:
            if not os.path.lexists(mark := self._beside(_MARK)):
                files.create(mark, b"")
            files.replace(path, _text(key), self._beside("ska"))
        except StorageError:
            if not key.id:
                # No file is closed too, and the old key is not.
                with suppress(OSError):
                    os.unlink(path)
                if key != self._key:
                    self._tell(key)
            raise
        self._tell(key)

    def close(self) -> None:
        if not self._key:
            if not os.path.isdir(os.path.dirname(self.settings.path)):
                return
            self._refuse_foreign()
        self._problem = ""
        self.install({ONLY: Key(Secret(os.urandom(KEY_BYTES)), "", cut=True, last=False)})
        if self._command:
            with suppress(subprocess.TimeoutExpired):
                self._command.wait(COMMAND_SECONDS)
            self._reap()
        if self._problem:
            raise ConfigError(self._problem)

    def _tell(self, key: Key) -> None:
        self._key, self._told, self._retry_at = key, None, 0
        if not key.id:
            self._kill()
        if not self._command:
            self._start()

    def _beside(self, ending: str) -> str:
        folder, name = os.path.split(self.settings.path)
        return os.path.join(folder, f".{name}.{ending}")

    def _refuse_foreign(self) -> None:
        """A private key looks just like one of ours, so only the mark tells them apart."""
        path = self.settings.path
        try:
            found = os.lstat(path)
        except FileNotFoundError:
            return
        except OSError as error:
            raise files.failure("read", path, error) from None
        ours = not found.st_size or os.path.lexists(self._beside(_MARK))
        if not (stat.S_ISREG(found.st_mode) and ours):
            raise ConfigError(
                f"{path} was not made by the agent; remove it, or give the key another path"
            )

    def _is_whole(self, key: Key) -> bool:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError), open(os.open(self.settings.path, flags), "rb") as file:
            private = not os.fstat(file.fileno()).st_mode & 0o077
            return private and Secret(file.read(64) or b"") == Secret(_text(key))
        return False

    def _start(self) -> None:
        settings, key = self.settings, self._key
        if not key or self._told == (key, settings.run):
            return
        self._told, self._began = (key, settings.run), uptime()
        if not settings.run:
            self._problem = ""
            return
        told = {
            "SKA_OUTPUT": settings.name,
            "SKA_PEER": settings.peers[0].name,
            "SKA_KEY_FILE": settings.path,
            "SKA_KEY_ID": key.id,
            "SKA_KEY_STATE": "fresh" if key.id else "closed",
        }
        inherited = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
        # What it prints may hold the key, so none of that reaches the log.
        quiet = subprocess.DEVNULL
        try:
            self._command = subprocess.Popen(
                settings.run,
                stdin=quiet,
                stdout=quiet,
                stderr=quiet,
                env=inherited | told,
                process_group=0,
            )
        except OSError as error:
            self._fail(f"cannot be run: {error.strerror}")

    def _reap(self) -> None:
        if not self._command:
            return
        status = self._command.poll()
        if status is None and uptime() >= self._began + COMMAND_SECONDS:
            self._kill()
            self._fail(f"did not end in {COMMAND_SECONDS} s")
        elif status is not None:
            self._command, self._problem = None, ""
            if status:
                self._fail(f"ended with status {status}")

    def _kill(self) -> None:
        command, self._command = self._command, None
        if command and command.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)
            command.wait()

    def _fail(self, how: str) -> None:
        self._told, self._retry_at = None, uptime() + self.settings.timing.pause
        self._problem = f"the command of {self.settings.name} {how}; try it by hand"


def _text(key: Key) -> bytes:
    return b64encode(key.secret.reveal()) + b"\n"
