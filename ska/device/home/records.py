"""The files of a home as typed records, which a process decodes only when they have changed.

`device.json` and the links change all day, and so have slots. The others are replaced whole.
A change to several files is first saved in `device.json`, and stays there until all have it.
"""

import errno
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

from ska.common.documents import Damaged, Json
from ska.device.home import slots, tips
from ska.device.home.links import Links
from ska.device.home.migrations import FORMAT
from ska.device.home.pins import Pin
from ska.device.home.slots import Slotted, Version
from ska.device.home.state import State
from ska.device.home.values import from_json, to_json
from ska.errors import Malformed, StorageError, root_cause
from ska.protocol.names import SERVER, read_name

DEVICE = "device.json"
CARD = "own.card"
LINKS = ".links"
PIN = ".pin"
JOURNAL = "journal"
"""Where 0.1 kept a change to several files."""
ENROL_AGAIN = "have this device revoked, and enrol it again in a new home"

_UNFINISHED = "changes"
# A bad sector or a wrong owner is one file's fault, and must not stop the work on others.
_OF_ONE_FILE = errno.EIO, errno.EACCES, errno.EISDIR
_MOST_KNOWN = 256

Changes = dict[str, Any]
"""By file, the record that it is to hold."""


class Known(NamedTuple):
    """A file as this process last read or wrote it."""

    record: Any = None
    version: Version | None = None
    parted: tips.Parted | None = None
    unfinished: Changes | None = None


class Records(Slotted):
    """A change that a crash cut short is finished before anything is read."""

    def __init__(self, path: str, patience: float, known: dict[str, Known]) -> None:
        super().__init__(path, patience)
        self._known = known
        self._current: dict[str, Known] = {}
        """Those that were read or written under this lock."""

    def __enter__(self) -> Self:
        try:
            self.load(DEVICE)
        except Damaged:
            pass  # Whatever needs that file meets the damage again.
        except BaseException:
            self.__exit__()
            raise
        return self

    def load(self, name: str) -> Any:
        """Return None if there is no such file."""
        known = self._current.get(name) or self._find(name)
        if name == DEVICE and known.unfinished:
            self.write(known.unfinished)
            self.write({DEVICE: known.record})
        return known.record

    def problem(self, name: str) -> str:
        """Check every byte of a file, whatever is known of it."""
        with suppress(StorageError):
            raw = self.read(name) or b""
            if found := slots.newest(raw):
                self.bring_to_rest(name, found, raw)
            if FORMAT.is_current(name, found.body if found else raw):
                return ""
        self._forget(name)
        try:
            self.load(name)
        except Damaged as error:
            return str(error)
        return ""

    def old_journal(self) -> Changes:
        raw = self.read(JOURNAL)
        return {} if raw is None else self._decode(JOURNAL, raw, _records)

    def save(self, changes: Changes) -> None:
        """Change the files, all or none. If there are several, `device.json` is among them."""
        if len(changes) == 1:
            self.write(changes)
        else:
            self._begin(changes)
            self.load(DEVICE)

    def save_from(self, source: Records, changes: Changes) -> None:
        """`save`, with changes that come from another home. That keeps no copy of their keys."""
        begun = source._begin(changes)
        source.remove(*(name for name in source.names() if name.endswith(LINKS)))
        source.mark_unsettled(DEVICE, begun)
        self._forget(DEVICE)
        self.take(DEVICE, source)
        self.load(DEVICE)

    def write(self, changes: Changes, first: Mapping[str, bytes] = {}) -> None:
        """Change the files. A crash may leave any of them as they were."""
        self._write({name: Known(record) for name, record in changes.items()}, first)

    def remove(self, *names: str) -> None:
        self._forget(*names)
        super().remove(*names)

    def _begin(self, changes: Changes) -> Version:
        others = {name: record for name, record in changes.items() if name != DEVICE}
        self._write({DEVICE: Known(changes[DEVICE], unfinished=others)}, {})
        version = self._current[DEVICE].version
        assert version  # noqa: S101
        return version

    def _write(self, wanted: Mapping[str, Known], first: Mapping[str, bytes]) -> None:
        whole, made, changed = dict(first), [], []
        for name, new in wanted.items():
            if name != DEVICE and not name.endswith(LINKS):
                whole[name] = FORMAT.encode(name, to_json(new.record))
                continue
            try:
                old = self._current.get(name) or self._find(name)
            except Damaged:
                old = Known()
            body, parted = _content(name, new, old)
            tip = parted.tip if parted else b""
            if old.version and (version := old.version.followed_by(body, tip)):
                changed.append((name, old.version, version, parted))
            else:
                if old.version:
                    self._forget(name)
                    self.mark_unsettled(name, old.version)
                version = Version.first(body, tip)
                whole[name] = version.image(at_rest=False)
                made.append((name, None, version, parted))
        self._forget(*wanted)
        if whole:
            self.replace(whole)
        for name, before, version, parted in (*made, *changed):
            if before:
                self.rewrite(name, before, version)
            else:
                self.mark_at_rest(name, version)
            record, _, _, unfinished = wanted[name]
            self._remember(name, Known(record, version, parted, unfinished))

    def _find(self, name: str) -> Known:
        try:
            known = self._known.get(name)
            if known and known.version and self.still_holds(name, known.version):
                self._current[name] = known
                return known
            self._forget(name)
            raw = self.read(name)
        except StorageError as error:
            if getattr(root_cause(error), "errno", None) in _OF_ONE_FILE:
                raise Damaged(f"{error}; if it is lost, {_remedy(name)}") from None
            raise
        if raw is None:
            return Known()
        version = slots.newest(raw)
        known = self._decode(name, version.body if version else raw, partial(_known, name, version))
        if version:
            self.bring_to_rest(name, version, raw)
        self._remember(name, known)
        return known

    def _decode[T](self, name: str, raw: bytes, read: Callable[[Json], T]) -> T:
        return FORMAT.decode(os.path.join(self.path, name), raw, read, _remedy(name))

    def _remember(self, name: str, known: Known) -> None:
        self._current[name] = known
        if known.version:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[name] = known

    def _forget(self, *names: str) -> None:
        for name in names:
            self._known.pop(name, None)
            self._current.pop(name, None)


def _content(name: str, new: Known, old: Known) -> tuple[bytes, tips.Parted | None]:
    """Return the body, and for links how they are parted between it and the tip."""
    if name == DEVICE:
        data = to_json(new.record)
        if new.unfinished:
            data[_UNFINISHED] = {each: to_json(record) for each, record in new.unfinished.items()}
        return FORMAT.encode(name, data), None
    if old.version and old.parted and (parted := tips.part_like(new.record, old.parted)):
        return old.version.body, parted
    parted = tips.part(new.record)
    return FORMAT.encode(name, to_json(parted.rest)), parted


def _known(name: str, version: Version | None, data: Json) -> Known:
    record = _record(name, data)
    if name.endswith(LINKS):
        parted = tips.Parted(record, version.tip if version else b"")
        return Known(tips.unite(parted), version, parted)
    return Known(record, version, None, _records(data.get(_UNFINISHED, {})))


def _records(data: Json) -> Changes:
    for name in data:
        # A name with a path in it would have a command run as root write outside the home.
        read_name(os.path.splitext(name)[0].encode())
    return {name: _record(name, each) for name, each in data.items()}


def _record(name: str, data: Json) -> Any:
    if name.endswith(LINKS):
        return from_json(Links, data)
    if name.endswith(PIN):
        return from_json(Pin, data)
    if name == DEVICE:
        return from_json(State, data)
    if name != CARD:
        raise Malformed
    from ska.protocol.trust import Card

    return from_json(Card, data)


def _remedy(name: str) -> str:
    if name in (DEVICE, JOURNAL):
        return ENROL_AGAIN
    if name == CARD:
        return "run `ska sync`, which replaces it"
    peer = os.path.splitext(name)[0]
    if peer == SERVER:
        return "run `ska session`, which replaces it"
    return (
        f"run `ska peers --repin {peer} FINGERPRINT`, with the one from `ska status` on {peer}; "
        f"or delete the file, if {peer} is revoked"
    )
