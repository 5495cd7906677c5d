"""A command that is killed or stopped is no dead end."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ska.errors import SkaError, StorageError
from ska.server import Server, restore
from ska.server.service import checks
from tests.fleet.support import back_up
from tests.harness import agree, killing
from tests.harness.commands import refused
from tests.harness.services import wait_for
from tests.server.support import bring_back, call, monitor, operate

URL = "https://localhost:8443"


@pytest.mark.parametrize("remote", [False, True])
def test_killed_init_is_finished_or_can_be_run_again(request, tmp_path, remote):
    options, words, reruns = {}, [], 0
    if remote:
        kms, postgres = map(request.getfixturevalue, ("kms", "postgres"))
    for step in itertools.count(1, 5 if remote else 1):
        path = tmp_path / str(step)
        if remote:
            options = {"kms": kms.config, "database": postgres.create_database()}
            words = [f"--{key}={value}" for key, value in options.items()]
        if not killing.was_killed("init", "--dir", path, "--url", URL, *words, step=step):
            break
        try:
            server = Server.open(path)
        except SkaError as error:
            assert "`ska init`" in str(error)  # noqa: PT017
            server, reruns = Server.init(path, URL, **options), reruns + 1
        with server:
            checks.check_vault(server.directory)
            server.invite("alice", tmp_path / f"{step}.invite")
        assert not list(path.rglob("*draft"))
    assert reruns > 10


def test_init_killed_while_it_clears_a_killed_run_can_be_run_again(tmp_path):
    for step in range(1, 20):
        words = "init", "--dir", tmp_path / str(step), "--url", URL
        assert killing.was_killed(*words, step=40)
        assert killing.was_killed(*words, step=step)
        Server.init(tmp_path / str(step), URL).close()


def test_of_two_inits_at_once_one_makes_the_server(tmp_path):
    for path in (tmp_path / str(number) for number in range(5)):
        runs = [killing.start("init", "--dir", path, "--url", URL) for _ in range(2)]
        assert sorted(run.join() or run.exitcode for run in runs) == [0, 1]
        with Server.open(path) as server:
            checks.check_vault(server.directory)


def test_killed_invite_is_finished_or_can_be_run_again(site):
    reruns = 0
    for step in itertools.count(1, 2):
        folder, names = site.file(), (f"a{step}", f"b{step}")
        if not killing.was_killed("invite", *names, "-o", folder, "--dir", site.path, step=step):
            break
        files = {name: folder / f"{name}.invite" for name in names}
        if (names[0], "invited") not in site.statuses():
            folder.mkdir(exist_ok=True)
            site.server.invite_many(files)
            reruns += 1
        assert sorted(folder.iterdir()) == list(files.values())
        agree(*map(site.use, files.values()))
    assert reruns > 10


def test_invite_replaces_no_file_that_is_of_use(plain, deploy):
    used, other = plain.invite("used"), plain.file()
    plain.use(used)
    other.write_text("notes")
    for file in (used, plain.invite("open"), deploy().invite("foreign"), other):
        content = file.read_bytes()
        with pytest.raises(StorageError, match="already exists"):
            plain.server.invite("new", file)
        assert file.read_bytes() == content


@pytest.mark.parametrize("command", ["rotate", "backup", "restore"])
def test_killed_maintenance_loses_nothing_and_can_be_run_again(plain, command):
    alice, file = plain.enrol("alice"), back_up(plain)
    for step in itertools.count(1, 5):
        new = plain.file()
        words = {"rotate": [], "backup": ["-o", new], "restore": [file]}[command]
        killed = killing.was_killed(command, *words, "--dir", plain.path, step=step)
        alice.rekey()
        if new.exists():
            assert restore.check(plain.path, new).devices == 1
        if not killed:
            break
    assert step > 10


def test_killed_rebuild_of_a_corrupt_store_keeps_its_revocations(plain):
    for name in "ab":
        plain.enrol(name)
    file = back_up(plain)
    plain.server.revoke("b")
    plain.server.close()
    store = plain.path / "store/store.sqlite"
    sound = store.read_bytes()
    # The fifth page is an index, so every row can be read.
    corrupt = sound[: 4 * 4096] + b"\xff" * 4096 + sound[5 * 4096 :]
    for step in itertools.count(1):
        for each in store.parent.iterdir():
            each.unlink()
        store.write_bytes(corrupt)
        run = killing.start("restore", file, "--dir", plain.path, step=step, counting={"rename"})
        run.join()
        assert bring_back(plain, file).revoked == 1, step
        if not run.exitcode:
            break
    assert step > 2


def stopped(*words, **when):
    process = psutil.Process(killing.start(*words, number=signal.SIGSTOP, **when).pid)
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED, "the command to stop")
    return process


def test_stopped_command_that_holds_the_locks_is_named_and_calls_resume(metered):
    site = metered().start()
    alice, _ = site.enrol("alice"), site.enrol("bob")
    words = "invite", "carol", "-o", site.file(), "--dir", site.path
    process = stopped(*words, step=1, counting={"_with_warrants"})
    try:
        with ThreadPoolExecutor() as pool:
            commands = [("revoke", "bob"), ("rotate",)]
            waiting = [pool.submit(refused, *each, "--dir", site.path) for each in commands]
            assert len(operate(site, "devices")) == 2
            assert monitor(site, "/health").status_code == 503
            assert all("Ctrl-Z" in each.result() for each in waiting)
    finally:
        process.send_signal(signal.SIGCONT)
    call(alice)
    wait_for(lambda: ("carol", "invited") in site.statuses(), "the invite")
