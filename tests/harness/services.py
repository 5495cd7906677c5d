"""Throwaway Cosmian KMS and PostgreSQL servers on loopback, for tests.

Each is a context manager with start, stop, kill and restart, and keeps its port and data across
them. Constructing one skips the test if the component is not installed.
"""

import contextlib
import os
import pwd
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ska"
COSMIAN = CACHE / "cosmian-5.28.0/bin/cosmian_kms"
LIBOQS = CACHE / "liboqs-0.13.0"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def require_liboqs():
    """Return `oqs`, using the cached build unless told of another. Child processes inherit it."""
    from ska import liboqs
    from ska.errors import SkaError

    if LIBOQS.exists():
        os.environ.setdefault("OQS_INSTALL_PATH", str(LIBOQS))
    try:
        return liboqs.load()
    except SkaError as error:
        pytest.skip(f"{error} For the tests, scripts/build-liboqs.sh builds one.")


class Service:
    """One child process and its descendants. Subclasses say how to run it and when it is ready."""

    stop_signal = signal.SIGTERM

    def __init__(self, directory, port=None):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = port or free_port()
        self.log = self.directory / f"{self.port}.log"
        self.process = None

    def spawn(self, **streams):
        raise NotImplementedError

    def ready(self):
        raise NotImplementedError

    def start(self):
        """Return once it serves. Does nothing if it is running."""
        if self.process is None:
            with self.log.open("ab") as log:
                self.process = self.spawn(stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        def up():
            assert self.process.poll() is None, self.log.read_text()
            return self.ready()

        try:
            wait_for(up, f"{type(self).__name__} to start")
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        """Shut it down in good order."""
        if self.process is not None:
            self.process.send_signal(self.stop_signal)
            self.process.wait(60)
            self.process = None

    def kill(self):
        """End it and its descendants with SIGKILL, as a crash would."""
        if self.process is None:
            return
        self.process.send_signal(signal.SIGSTOP)  # So that it forks no more.
        family = self._signal(signal.SIGKILL)
        self.process.wait()
        self.process = None
        wait_for(lambda: not any(map(_alive, family)), "the killed processes to end")

    def restart(self):
        self.stop()
        return self.start()

    @contextlib.contextmanager
    def frozen(self):
        """Inside the block, the kernel accepts connections but nothing answers."""
        self.process.send_signal(signal.SIGSTOP)
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number):
        if self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        family = [*parent.children(recursive=True), parent]
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return family

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


def _alive(process):
    try:
        # A process keeps its sockets until its last thread is gone.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


class Cosmian(Service):
    """Cosmian KMS, run by kms-config/start.sh. `config` is the file for `ska init --kms`."""

    stop_signal = signal.SIGINT  # On SIGTERM it waits for kept connections to close.

    def __init__(self, directory, port=None, *, rsa=False, softhsm=False):
        if not COSMIAN.exists():
            pytest.skip("Cosmian KMS is not built: run kms-config/build.sh (about ten minutes)")
        if softhsm and not shutil.which("softhsm2-util"):
            pytest.skip("SoftHSM is not installed (Debian: softhsm2)")
        super().__init__(directory, port)
        self.options = ["--rsa"] * rsa + ["--softhsm"] * softhsm
        self.url = f"https://127.0.0.1:{self.port}"
        self.config = self.directory / "client.toml"

    @contextlib.contextmanager
    def away(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def spawn(self, **streams):
        place = ["--dir", self.directory, "--port", str(self.port)]
        return subprocess.Popen([ROOT / "kms-config/start.sh", *place, *self.options], **streams)

    def ready(self):
        if not self.config.exists():
            return False
        tls = ssl.create_default_context(cafile=self.directory / "ca.pem")
        tls.load_cert_chain(self.directory / "client.pem", self.directory / "client.key")
        direct = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )
        try:
            direct.open(f"{self.url}/version", timeout=5).close()
        except OSError:
            return False
        return True


class Postgres(Service):
    """A PostgreSQL cluster in a temporary directory, which leaving the `with` block removes.

    `url` names its default database, and `create_database()` gives the URL of an empty one.
    With a running `primary`, it is a standby of that.
    """

    password = "throwaway-password"
    stop_signal = signal.SIGINT  # Fast shutdown: SIGTERM waits for every client to leave.

    def __init__(self, port=None, *, primary=None):
        self.psycopg = pytest.importorskip(
            "psycopg", reason='psycopg is not installed: pip install ".[postgres]"'
        )
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
        initdb = shutil.which("initdb") or next(iter(debian), None)
        if initdb is None:
            pytest.skip("the PostgreSQL server is not installed (Debian: postgresql)")
        self.programs = Path(initdb).resolve().parent
        # PostgreSQL refuses to run as root, and no other user can enter pytest's directories.
        super().__init__(tempfile.mkdtemp(prefix="ska-postgres-"), port)
        self.identity = {"cwd": self.directory}
        if os.geteuid() == 0:
            user = pwd.getpwnam("nobody")
            os.chown(self.directory, user.pw_uid, user.pw_gid)
            self.identity |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        (self.directory / "password").write_text(self.password)
        (self.directory / "password").chmod(0o644)
        options = "-D data -U ska -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        command = [initdb, *options.split()]
        if primary:
            options = "-D data --write-recovery-conf --checkpoint fast --no-sync -d"
            command = [self.programs / "pg_basebackup", *options.split(), primary.url]
        subprocess.run(command, check=True, capture_output=True, **self.identity)
        self.url = self._url("postgres")

    def _url(self, database):
        return f"postgresql://ska:{self.password}@127.0.0.1:{self.port}/{database}"

    def create_database(self, options=""):
        name = f"ska_{uuid.uuid4().hex}"
        self.sql(f"CREATE DATABASE {name} {options}")
        return self._url(name)

    def sql(self, statement):
        with self.psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def set(self, name, value):
        """Change a setting of the running cluster."""
        self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        self.sql("SELECT pg_reload_conf()")
        wait_for(lambda: self.sql(f"SHOW {name}") == [(value,)], f"{name} to change")

    def spawn(self, **streams):
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return subprocess.Popen([self.programs / "postgres", *options], **streams, **self.identity)

    def ready(self):
        try:
            self.psycopg.connect(self.url, connect_timeout=5).close()
        except self.psycopg.OperationalError:
            return False
        return True

    def discard(self):
        """End it as a crash would, but that it gives back its shared memory. Remove its data."""
        self.stop_signal = signal.SIGQUIT
        self.stop()
        if self.directory.exists():
            shutil.rmtree(self.directory)

    def __exit__(self, *_):
        self.discard()
