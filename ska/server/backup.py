"""Backing up the store while the server runs."""

import os
from typing import BinaryIO

from ska.common import files
from ska.common.files import StrPath
from ska.server.admin import backup_file
from ska.server.admin.backup_file import Header, SavedKeystone, Summary, Writer
from ska.server.admin.facade import Server
from ska.server.store import devices
from ska.server.store.tables import Rows


def write(server: Server, file: StrPath | BinaryIO) -> Summary:
    """Back up one moment of the store. A file appears whole or not at all."""
    if not isinstance(file, str | os.PathLike):
        return _write(server, file, "-")
    with files.creating(file) as stream:
        return _write(server, stream, str(file))


def _write(server: Server, stream: BinaryIO, name: str) -> Summary:
    directory = server.directory
    with directory.store.snapshot() as records:
        records.check_keys()
        current = records.storage_keys.current()
        header = Header(
            directory.deployment,
            directory.now(),
            records.decisions.meta().request_limit,
            " ".join(sorted(records.wrap_keys.kems())),
            current.generation,
            current.handle,
            current.protected,
        )
        # From the vault and not from memory: the backup is of no use unless the vault has it.
        key = directory.release(current.handle, current.protected)
        writer = Writer(stream, header, backup_file.header_key(directory.path), key)
        writer.keystone(SavedKeystone(directory.release_keystone(), records.decisions.meta().epoch))
        for table in backup_file.PLAIN_TABLES:
            for checked in (rows := Rows(records.session, table)).pages():
                if not all(each.sound for each in checked):
                    raise rows.damaged()
                writer.table(table, [each.row for each in checked])
        for found in records.devices.rows.pages():
            for each in found:
                if not each.sound:
                    raise devices.damaged(records.devices.name_of(each))
            page = [each.row for each in found]
            identities = records.devices.identities_of(page)
            writer.devices(
                backup_file.SavedDevice(row, records.devices.keys(row), identities.get(row.id))
                for row in page
            )
        for events in records.audit.pages():
            writer.events(events)
        return writer.finish(name)
