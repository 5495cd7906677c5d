import os
import stat
from pathlib import Path

import pytest

from ska.errors import InputError, SkaError, StorageError
from ska.protocol.encoding import join, split
from ska.server import backup, restore
from ska.server.store import tables
from ska.server.vault.embedded import EmbeddedVault
from tests.operations.support import call

MAGIC = b"SKA backup\n"


def test_backup_is_private_and_shows_no_secret_or_name(site):
    site.enrol("alice-the-device")
    site.invite("bob-the-invite")
    file = Path(site.backup())
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with site.server.store.reading() as records:
        secrets = [
            key.reveal()
            for name in ("alice-the-device", "bob-the-invite")
            for key in records.named(name).keys
            if key
        ]
        sealer = site.server.store.sealer
        secrets.append(sealer.key(records.cursor, sealer.current(records.cursor)).reveal())
    assert len(secrets) == 6
    assert not any(secret in file.read_bytes() for secret in (*secrets, b"alice-the-device"))


def test_backup_does_not_open_without_the_vault(plain):
    file = plain.backup()
    (plain.path / "vault.json").write_bytes(EmbeddedVault.encode({}))
    with pytest.raises(SkaError, match="needs the vault"):
        restore.check(plain.path, file)


def test_backup_never_overwrites_and_leaves_nothing_when_it_fails(plain):
    plain.enrol("alice")
    file = Path(plain.backup())
    content, listing = file.read_bytes(), os.listdir(plain.scratch)
    with pytest.raises(StorageError, match="already exists"):
        backup.write(plain.server, file)
    plain.execute("UPDATE devices SET secrets = ?", bytes(100))
    with pytest.raises(SkaError, match="damaged"):
        plain.backup()
    assert (file.read_bytes(), os.listdir(plain.scratch)) == (content, listing)


def test_backup_sees_one_moment_while_calls_go_on(site, monkeypatch):
    devices = [site.enrol(name) for name in "abc"]
    monkeypatch.setattr(tables, "PAGE", 1)
    pages = backup.device_pages

    def with_calls_between(cursor):
        for page in pages(cursor):
            yield page
            for device in devices:
                call(device)

    with monkeypatch.context() as patch:
        patch.setattr(backup, "device_pages", with_calls_between)
        file = site.backup()
    assert site.query("SELECT counter FROM devices") == [(3,)] * 3
    site.lose_store()
    site.restore(file)
    assert site.query("SELECT counter FROM devices") == [(0,)] * 3


def test_every_altered_byte_and_every_cut_is_refused(plain):
    plain.invite("alice")
    good = Path(plain.backup()).read_bytes()
    frames = split(good.removeprefix(MAGIC))
    flipped = [good[:at] + bytes([good[at] ^ 0x41]) + good[at + 1 :] for at in range(len(good))]
    dropped = [MAGIC + join(*frames[:at], *frames[at + 1 :]) for at in range(len(frames))]
    swapped = MAGIC + join(*frames[:2], frames[3], frames[2], *frames[4:])
    cut = [good[:at] for at in range(0, len(good), 7)]
    file = plain.file()
    for bad in (*flipped, *dropped, *cut, swapped, good + b"\n"):
        file.write_bytes(bad)
        with pytest.raises(InputError):
            restore.check(plain.path, file)
    file.write_bytes(good)
    assert restore.check(plain.path, file)[2:] == (1, 2, len(good))


def test_later_format_asks_for_an_update(plain, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(backup, "FORMAT", 2)
        file = plain.backup()
    with pytest.raises(InputError, match=r"format 2 .* update SKA"):
        plain.restore(file)
