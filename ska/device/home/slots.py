"""Files that are changed in place, which costs a fraction of replacing them.

    head 0 | head 1 | slot 0 | slot 1

The content is a *body*, in one slot, and a short *tip*. A head holds the tip, names the slot, and
has a checksum over both. It fits one sector, and is alone in its block.

A file is *at rest* when the heads are the same and the other slot is all zeros. The second head is
written only after everything else is on disk, the file's name included. So a file that looks at
rest has nothing older behind it that a power cut could bring back, and no draft beside it. Any
other is brought to rest before its content is used.

A new tip overwrites both heads, with one sync. Each head is whole by itself, so the same write
commits the new state and erases the old, and a crash leaves one or the other. A new body goes to
the empty slot, and the old slot is wiped once that is on disk.
"""

import hashlib
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ska.common.files import Locked, failure

_BLOCK = 4096
_SECTOR = 512
_HEADS = 2 * _BLOCK
_CHECK_BYTES = 16
# The generation, the slot, the room, and the lengths of the body and the tip.
_FIELDS = struct.Struct(">QBIIH")
_TIP_AT = _CHECK_BYTES + _FIELDS.size
TIP_BYTES = _SECTOR - _TIP_AT
# A file whose body fills less than this share of a slot is made anew, to give the space back.
_SPARSE = 16


class Version(NamedTuple):
    """What a file holds, and where."""

    generation: int
    slot: int
    room: int
    """The size of each slot."""
    body: bytes
    digest: bytes
    tip: bytes
    head: bytes

    def __repr__(self) -> str:
        return f"<Version {self.generation}>"

    @classmethod
    def first(cls, body: bytes, tip: bytes) -> Version:
        room = max(_BLOCK, 1 << len(body).bit_length())
        return _version(0, 0, room, body, hashlib.sha256(body).digest(), tip)

    def followed_by(self, body: bytes, tip: bytes) -> Version | None:
        """Return None if the body needs a file of another size."""
        if body == self.body:
            return _version(self.generation + 1, self.slot, self.room, body, self.digest, tip)
        if not len(body) <= self.room <= max(_BLOCK, _SPARSE * len(body)):
            return None
        digest = hashlib.sha256(body).digest()
        return _version(self.generation + 1, 1 - self.slot, self.room, body, digest, tip)

    def image(self, *, at_rest: bool) -> bytes:
        heads, slots = [self.head if at_rest else b""] * 2, [b""] * 2
        heads[self.slot], slots[self.slot] = self.head, self.body
        parts = [each.ljust(_BLOCK, b"\0") for each in heads]
        return b"".join(parts + [each.ljust(self.room, b"\0") for each in slots])


def _version(
    generation: int, slot: int, room: int, body: bytes, digest: bytes, tip: bytes
) -> Version:
    rest = _FIELDS.pack(generation, slot, room, len(body), len(tip)) + tip
    head = hashlib.sha256(digest + rest).digest()[:_CHECK_BYTES] + rest
    return Version(generation, slot, room, body, digest, tip, head.ljust(_BLOCK, b"\0"))


def newest(raw: bytes) -> Version | None:
    """Return None if no head is whole: the file is damaged, or has no slots."""
    if len(raw) < _HEADS:
        return None
    whole = []
    for head in {raw[:_SECTOR], raw[_BLOCK : _BLOCK + _SECTOR]}:
        generation, slot, room, length, tip_length = _FIELDS.unpack_from(head, _CHECK_BYTES)
        if generation < 2**63 and slot < 2 and length <= room and len(raw) == _HEADS + 2 * room:
            body, tip = raw[_HEADS + slot * room :][:length], head[_TIP_AT:][:tip_length]
            found = _version(generation, slot, room, body, hashlib.sha256(body).digest(), tip)
            whole += [found] * found.head.startswith(head)
    return max(whole, default=None)


class Slotted(Locked):
    """A locked directory with such files."""

    def head(self, name: str) -> bytes:
        """A value that changes whenever the content does."""
        return self.read(name, _CHECK_BYTES) or b""

    def still_holds(self, name: str, version: Version) -> bool:
        """Every write begins with a head, so the heads tell whether anyone has begun one."""
        return self.read(name, _HEADS) == 2 * version.head

    def bring_to_rest(self, name: str, version: Version, raw: bytes) -> None:
        """Finish a write that was cut short. This also mends a damaged head."""
        if raw != version.image(at_rest=True):
            self.sync()
            # The padding too, as damage there would keep the file from ever looking at rest.
            padded = version._replace(body=version.body.ljust(version.room, b"\0"))
            with self._writing(name) as fd:
                _commit(fd, padded, version.room)

    def mark_at_rest(self, name: str, version: Version) -> None:
        """For a new file, once its name is on disk."""
        with self._writing(name) as fd:
            _pwrite(fd, version.head, (1 - version.slot) * _BLOCK)

    def mark_unsettled(self, name: str, version: Version) -> None:
        """Before the file is replaced or moved, so that a reader clears up after a crash."""
        with self._writing(name) as fd:
            _pwrite(fd, bytes(_BLOCK), (1 - version.slot) * _BLOCK)
            os.fdatasync(fd)

    def rewrite(self, name: str, old: Version, new: Version) -> None:
        """`old` is at rest, and `new` follows it."""
        with self._writing(name) as fd:
            if new.slot == old.slot:
                _pwrite(fd, 2 * new.head, 0)
                os.fdatasync(fd)
            else:
                _commit(fd, new, len(old.body))

    @contextmanager
    def _writing(self, name: str) -> Iterator[int]:
        try:
            fd = os.open(name, os.O_WRONLY | os.O_NOFOLLOW, dir_fd=self._fd)
            try:
                yield fd
            finally:
                os.close(fd)
        except OSError as error:
            raise failure("write to", self.path, error) from None


def _commit(fd: int, new: Version, to_wipe: int) -> None:
    own, other = new.slot, 1 - new.slot
    _pwrite(fd, new.head, own * _BLOCK)
    _pwrite(fd, new.body, _HEADS + own * new.room)
    os.fdatasync(fd)
    _pwrite(fd, bytes(_BLOCK), other * _BLOCK)
    _pwrite(fd, bytes(to_wipe), _HEADS + other * new.room)
    os.fdatasync(fd)
    # This needs no sync: if it is lost, the next reader only repeats the above.
    _pwrite(fd, new.head, other * _BLOCK)


def _pwrite(fd: int, data: bytes, at: int) -> None:
    while data:
        written = os.pwrite(fd, data, at)
        data, at = data[written:], at + written
