import io
import os
import stat
from pathlib import Path

import pytest

from ska.errors import InputError, SkaError, StorageError
from ska.protocol.encoding import join, split
from ska.server import backup, restore
from ska.server.admin import backup_file
from ska.server.vault.embedded import EmbeddedVault
from tests.fleet.support import back_up
from tests.server.support import (
    bring_back,
    call,
)

MAGIC = b"SKA backup\n"


def test_backup_is_private_and_shows_no_secret_or_name(site):
    site.enrol("alice-the-device")
    site.invite("bob-the-invite")
    file = Path(back_up(site))
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with site.directory.store.reading() as records:
        secrets = [
            key.reveal()
            for name in ("alice-the-device", "bob-the-invite")
            for key in records.devices.keys(records.devices.named(name))
            if key
        ]
        keys = records.storage_keys
        secrets.append(keys.key(keys.current().generation).reveal())
    assert len(secrets) == 6
    assert not any(secret in file.read_bytes() for secret in (*secrets, b"alice-the-device"))


def test_backup_does_not_open_without_the_vault(plain):
    file = back_up(plain)
    (plain.path / "vault.json").unlink()
    EmbeddedVault(plain.path).create()
    with pytest.raises(SkaError, match="needs the vault"):
        restore.check(plain.path, file)


def test_backup_never_overwrites_and_leaves_nothing_when_it_fails(plain):
    plain.enrol("alice")
    file = Path(back_up(plain))
    content, listing = file.read_bytes(), os.listdir(plain.scratch)
    with pytest.raises(StorageError, match="already exists"):
        backup.write(plain.server, file)
    plain.execute("UPDATE devices SET secrets = ?", bytes(100))
    with pytest.raises(SkaError, match="damaged"):
        back_up(plain)
    assert (file.read_bytes(), os.listdir(plain.scratch)) == (content, listing)


def test_backup_sees_one_moment_while_calls_go_on(site):
    devices, file = [site.enrol(name) for name in "abc"], site.file()
    before = site.query("SELECT counter FROM devices ORDER BY name")

    class WithCallsBetween(io.FileIO):
        def write(self, data):
            for device in devices:
                call(device)
            return super().write(data)

    with WithCallsBetween(file, "w") as stream:
        backup.write(site.server, stream)
    assert site.query("SELECT counter FROM devices ORDER BY name") > before
    site.lose_store()
    bring_back(site, file)
    assert site.query("SELECT counter FROM devices ORDER BY name") == before


def test_every_altered_byte_and_every_cut_is_refused(plain):
    plain.invite("alice")
    good = Path(back_up(plain)).read_bytes()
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
        patch.setattr(backup_file, "FORMAT", 99)
        file = back_up(plain)
    with pytest.raises(InputError, match=r"format 99 .* update SKA"):
        bring_back(plain, file)
