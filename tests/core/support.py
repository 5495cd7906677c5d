"""Worlds to test in: a server and its devices, in memory or as real processes."""

import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

from ska import Device
from ska.protocol.observer import NOBODY, Observer


def configure(directory, top="", bottom=""):
    path = Path(directory, "ska.toml")
    path.write_text(f"{top}\n{path.read_text()}\n{bottom}\n")


def ska(*args, env=None):
    clean = {key: value for key, value in os.environ.items() if key not in ("SKA_DIR", "SKA_HOME")}
    argv = [sys.executable, "-m", "ska", *map(str, args)]
    return subprocess.run(
        argv, capture_output=True, text=True, env=clean | (env or {}), timeout=120
    )


def ska_json(*args, env=None):
    done = ska(*args, "--json", env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refused(*args):
    """Run a command that must fail with one line and no output, and return that line."""
    done = ska(*args)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    [line] = done.stderr.splitlines()
    assert line.startswith("ska: ")
    assert ";" in line or ", so " in line, "an error names its remedy"
    return line


def fork(function, *args):
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    return process


def contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def flipped(data, position):
    altered = bytearray(data)
    altered[position] ^= 1
    return bytes(altered)


def agree(issuer, collector):
    key = issuer.session(collector.name)
    assert collector.collect(issuer.name, key.id).reveal() == key.reveal()
    return key


class Material(Observer):
    def __init__(self):
        self.seen = {}

    def material(self, kind, algorithm, value):
        self.seen.setdefault(kind, []).append(value)


class World:
    def __init__(self, server, scratch):
        self.server = server
        self.scratch = scratch

    def invite(self, name, **options):
        path = self.scratch / f"{name}-{os.urandom(4).hex()}.invite"
        self.server.invite(name, path, **options)
        return path

    def enrol(self, name, observer=NOBODY, **options):
        invite = self.invite(name, **options)
        return Device.enroll(invite, invite.with_suffix(".home"), observer=observer)

    def agree_with_server(self, device):
        key = device.session()
        assert self.server.collect(device.name, key.id).reveal() == key.reveal()
        return key

    def dump(self):
        tables = ("devices", "identities", "links", "audit", "wrap_keys", "storage_keys")
        with self.server.store.database.reading() as cursor:
            return {table: cursor.query(f"SELECT * FROM {table}") for table in tables}

    def events(self):
        return [(event.event, event.device) for event in self.server.audit()]
