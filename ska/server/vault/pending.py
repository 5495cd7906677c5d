"""The record of a move between vaults that has begun and is not yet finished.

`ska.toml` and the store cannot change in one step. The store's commit is the switch, and this
record says which vault to open until `ska.toml` has caught up, and which keys to erase afterwards.
"""

from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from pathlib import Path

from ska.common import files
from ska.common.documents import Format, Json

FOLDER = "moving"
FILE = "move.json"
_FORMAT = Format({})


@dataclass
class End:
    kms: Path | None
    """None for `vault.json`."""
    handles: list[str] = field(default_factory=list)


@dataclass
class Move:
    source: End
    target: End
    backup: str
    """The name of the backup that is made before the source loses its keys."""
    pointer: bytes = b""
    """To the keystone in the target. The store has it once the move has committed."""

    def write(self, folder: files.Locked) -> None:
        ends = [[end.kms and str(end.kms), end.handles] for end in (self.source, self.target)]
        data = {"ends": ends, "backup": self.backup, "pointer": b64encode(self.pointer).decode()}
        folder.replace({FILE: _FORMAT.encode(FILE, data)})


def read(directory: Path) -> Move | None:
    def convert(data: Json) -> Move:
        source, target = (End(kms and Path(kms), list(handles)) for kms, handles in data["ends"])
        return Move(source, target, str(data["backup"]), b64decode(data["pointer"]))

    path = directory / FOLDER / FILE
    remedy = "remove it, and set `kms` in ska.toml to the vault that `ska vault check` accepts"
    try:
        return _FORMAT.decode(str(path), path.read_bytes(), convert, remedy)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise files.failure("read", path, error) from None
