"""A disk's log of writes, and the files that a cut of power could leave on it."""

import itertools
import os
import shutil
import struct
import subprocess
from typing import NamedTuple

SECTOR, BLOCK, SIZE = 512, 4096, 16 << 20
_MAGIC = 0x6A736677736872
_FLUSH, _FUA, _DISCARD, _MARK = 1, 2, 4, 8
_FEW = 3


class Entry(NamedTuple):
    flags: int
    offset: int
    data: bytes


def make(image):
    with image.open("wb") as file:
        file.truncate(SIZE)
    options = f"-q -t ext4 -b {BLOCK} -N 512 -E lazy_itable_init=0,lazy_journal_init=0,nodiscard"
    subprocess.run(["mke2fs", *options.split(), image], check=True)


def read_log(path):
    """The format is described in the kernel's drivers/md/dm-log-writes.c."""
    with path.open("rb") as file:
        magic, version, count, size = struct.unpack_from("<QQQI", file.read(SECTOR))
        assert (magic, version, size) == (_MAGIC, 1, SECTOR)
        for _ in range(count):
            head = file.read(SECTOR)
            sector, sectors, flags, length = struct.unpack_from("<4Q", head)
            assert not flags & _DISCARD
            data = head[32 : 32 + length] if flags & _MARK else file.read(sectors * SECTOR)
            yield Entry(flags, sector * SECTOR, data)


def read_tree(folder):
    """Return each path with its contents, or None for a folder."""
    # SQLite makes its shared memory afresh when the first process opens the store.
    paths = (path for path in folder.rglob("*") if not path.name.endswith("-shm"))
    return frozenset(
        (str(path.relative_to(folder)), None if path.is_dir() else path.read_bytes())
        for path in paths
    )


def write_tree(tree, folder):
    folder.mkdir()
    for name, data in sorted(tree):
        (folder / name).mkdir(0o700) if data is None else (folder / name).write_bytes(data)


class Disk:
    """`tries` is how many random ways to try, of each kind, in which a flush is cut short."""

    def __init__(self, image, scratch, random, tries):
        self.states = 0
        self.whole = set()
        """The trees that a cut at a flush leaves, as against one between two."""
        self._scratch, self._random, self._tries = scratch, random, tries
        self._trees = {}
        blocks = _split([(0, image.read_bytes())], BLOCK)
        self._blocks = {at: data for at, data in blocks if data != bytes(BLOCK)}

    def replay(self, log, folders):
        """Return, for each mark that has a folder, all trees until the next. The first is sure.

        The log holds a write back until its flush, so a mark never seems later than it was.
        """
        found, trees, folder, unflushed = {}, [], None, []
        for entry in log:
            if entry.flags & _MARK:
                number = int(entry.data) if entry.data.isdigit() else None
                before, folder = folder, folders.get(number)
                if folder:
                    trees = found[number] = (
                        trees[-1:] if folder == before else [self._recover([], folder)]
                    )
                    self.whole.update(trees)
                continue
            unflushed += [(entry.offset, entry.data)] if entry.data else []
            if entry.flags & (_FLUSH | _FUA) and unflushed:
                if folder:
                    trees += [
                        self._recover(part, folder) for part in (*self._parts(unflushed), unflushed)
                    ]
                    self.whole.add(trees[-1])
                _apply(self._blocks, _split(unflushed, BLOCK))
                unflushed = []
        _apply(self._blocks, _split(unflushed, BLOCK))
        return {number: list(dict.fromkeys(trees)) for number, trees in found.items()}

    def _parts(self, writes):
        """Yield what may have reached the disk: in order, in any order, and torn within blocks."""
        if not self._tries:
            return
        parts = [writes[:end] for end in range(1, len(writes))]
        for size in (BLOCK, SECTOR):
            pieces = [each for each in _split(writes, size) if each[1] != self._read(*each)]
            if len(pieces) <= _FEW:
                sizes = range(1, len(pieces))
                parts += [list(part) for n in sizes for part in itertools.combinations(pieces, n)]
            else:
                for _ in range(self._tries):
                    # Mostly lost or mostly kept, as well as half and half.
                    count = self._random.randint(1, len(pieces) - 1)
                    chosen = sorted(self._random.sample(range(len(pieces)), count))
                    parts.append([pieces[at] for at in chosen])
        yield from dict.fromkeys(map(tuple, parts))

    def _read(self, offset, like):
        block = self._blocks.get(offset - offset % BLOCK, bytes(BLOCK))
        return block[offset % BLOCK :][: len(like)]

    def _recover(self, writes, folder):
        """Repair the file system as a boot does, and read one folder."""
        self.states += 1
        image, out = self._scratch / "image", self._scratch / "out"
        with image.open("wb", buffering=0) as file:
            file.truncate(SIZE)
            for offset, data in (*self._blocks.items(), *writes):
                os.pwrite(file.fileno(), data, offset)
        repair = subprocess.run(["e2fsck", "-p", image], capture_output=True, text=True)
        assert repair.returncode in (0, 1), repair.stdout + repair.stderr
        out.mkdir()
        dump = ["debugfs", "-R", f'rdump /{folder} "{out}"', image]
        errors = subprocess.run(dump, check=True, capture_output=True, text=True).stderr
        # It prints its version, and exits with 0 whatever happens.
        assert len(errors.splitlines()) == 1, errors
        tree = read_tree(out / folder)
        shutil.rmtree(out)
        return self._trees.setdefault(tree, tree)

    def equals(self, image):
        blocks = _split([(0, image.read_bytes())], BLOCK)
        return all(data == self._read(offset, data) for offset, data in blocks)


def _split(writes, size):
    for offset, data in writes:
        for at in range(0, len(data), size):
            yield offset + at, data[at : at + size]


def _apply(blocks, pieces):
    for offset, data in pieces:
        assert (offset % BLOCK, len(data)) == (0, BLOCK)
        blocks[offset] = data
