"""A server directory with devices, on either vault and either store."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import closing

from ska import Device
from ska.common.addresses import free_port
from ska.server import Server, backup, config, directory, restore
from ska.server.store import schema
from ska.server.throwaway import ServerProcess


def configure(path, **settings):
    file = path / config.FILE
    text = re.sub(rf"(?m)^({'|'.join(settings)}) = .*\n", "", file.read_text())
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in settings.items() if value)
    file.write_text("".join(lines) + text)


class Site:
    def __init__(self, scratch, kms=None, database=None, **settings):
        self.scratch = scratch
        self.path = scratch / "server"
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        Server.init(self.path, self.url, kms=kms, database=database).close()
        if settings:
            configure(self.path, **settings)
        self.server = Server.open(self.path)
        self._devices = []
        self._files = 0

    def close(self):
        for each in (*self._devices, self.server):
            each.close()

    def file(self):
        self._files += 1
        return self.scratch / f"file{self._files}"

    def process(self, workers=1):
        return ServerProcess(self.path, self.url, "--workers", str(workers))

    def invite(self, name, **options):
        return self.server.invite(name, self.file(), **options).file

    def use(self, invite):
        self._devices.append(Device.enroll(invite, self.file()))
        return self._devices[-1]

    def enrol(self, name, **options):
        return self.use(self.invite(name, **options))

    def backup(self):
        return backup.write(self.server, self.file()).file

    def restore(self, file):
        return restore.restore(self.path, file)

    def statuses(self):
        return sorted((device.name, device.status) for device in self.server.devices())

    def query(self, sql, *parameters):
        with self.server.store.database.reading() as cursor:
            return cursor.query(sql, *parameters)

    def execute(self, sql, *parameters):
        with self.server.store.database.writing() as cursor:
            cursor.execute(sql, *parameters)

    def dump(self):
        return {table: sorted(self.query(f"SELECT * FROM {table}")) for table in schema.TABLES}

    def lose_store(self):
        if not self.server.config.database:
            shutil.rmtree(self.path / "store")
            return
        with closing(directory.open_database(self.path, self.server.config)) as database:  # noqa: SIM117
            with database.writing() as cursor:
                cursor.execute(f"DROP TABLE {', '.join(schema.TABLES)}")

    def ska(self, *words, status=0):
        """Run the command as an operator would. Return its JSON, or its error."""
        argv = [sys.executable, "-m", "ska", *map(str, words), "--dir", self.path, "--json"]
        done = subprocess.run(argv, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else json.loads(done.stdout)


def call(device):
    """Make one call that works and leaves the chain the same but for its step."""
    caller = device._caller()
    with caller.turn(30):
        caller.open_link("server")


def agree(issuer, collector):
    key = issuer.session(collector.name)
    assert collector.collect(issuer.name, key.id).reveal() == key.reveal()
