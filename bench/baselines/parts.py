"""SKA and its baselines, entered in races. `targets.py` says which are compared."""

import argparse
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bench import machine
from bench.agreement import crowd, trial
from bench.agreement.target import Target, local
from bench.baselines import kerberos, openssl
from bench.baselines.cosmian import Prototype, cosmian
from bench.baselines.programs import ProgramError, locate, own_script, require, run
from bench.baselines.race import Race, timed
from bench.keys import agree
from bench.net import Conditions, NetworkPath
from bench.results import Cell
from bench.tls.contenders import Contender
from bench.tls.rig import Rig
from ska import Device

SCHEME = "hybrid"
BATCH = 100
TICKETS = 5000
SYNCS = 200
# Long enough that the round trips, and not the work at the ends, make up the time.
FAR = Conditions(rtt_ms=200)
ENTROPY_BYTES = 1_000_000
# One certificate each way is the cheapest mutual handshake.
HANDSHAKE = Contender("X25519MLKEM768", "mldsa65", mutual=True, intermediate=False)
# About the size of a link's state.
_STATE = bytes(1024)


def _server(race: Race, profile: str = "default", kms: Path | None = None, **way: bool) -> Target:
    return race.stack.enter_context(local(SCHEME, profile, kms, **way))


def _enrolled(race: Race, server: Target) -> Device:
    (user,) = race.stack.enter_context(server.users(SCHEME, 1))
    return race.stack.enter_context(Device.enroll(*user))


def _add_handshakes(race: Race, repeats: int) -> None:
    rig = race.stack.enter_context(Rig())

    def step(cell: Cell) -> None:
        measures = rig.connect(HANDSHAKE)
        # Only the server's first answer shows that it has authenticated the client.
        cell.add(measures["first_byte_ms"], **measures)

    race.add("handshake", step, repeats)
    with race.optional("s_server"):
        tool = race.stack.enter_context(openssl.handshakes(HANDSHAKE, race.folder("openssl")))
        race.add("s_server", tool, warm_up=False)


def _round_trip(path: NetworkPath, cell: Cell) -> None:
    for elapsed in path.round_trips(3):
        cell.add(elapsed)


def enrol(race: Race, _: argparse.Namespace) -> None:
    def add(work: str, server: Target, how: trial.Trial, repeats: int) -> None:
        race.add(work, partial(trial.attempt, server, how), repeats, scheme=SCHEME)

    trial.gnu_time()
    embedded = _server(race)
    add("library", embedded, trial.library, 20)
    add("process", embedded, trial.process, 3)
    add("plain", _server(race, plain=True), trial.library, 20)
    _add_handshakes(race, 20)
    with race.optional("plain-far", "round-trip"):
        far = _server(race, plain=True, emulate=True)
        if far.path:
            far.path.apply(FAR)
            add("plain-far", far, trial.library, 2)
            race.add("round-trip", partial(_round_trip, far.path))
    with race.optional("library-cosmian", "paper-cosmian", "prototype", "prototype-keyed"):
        kms = race.stack.enter_context(cosmian(race.folder("kms")))
        add("library-cosmian", _server(race, kms=kms.config), trial.library, 20)
        add("paper-cosmian", _server(race, "paper", kms.config), trial.process, 2)
        prototype = Prototype(kms)
        race.add("prototype", timed(prototype.agree))
        race.add("prototype-keyed", timed(partial(prototype.agree, prototype.create_keys())), 2)


def _prototype_crowd(prototype: Prototype, count: int, cell: Cell) -> None:
    def user() -> float:
        prototype.agree()
        return (time.perf_counter() - start) * 1000

    with ThreadPoolExecutor(count) as pool:
        start = time.perf_counter()
        running = [pool.submit(user) for _ in range(count)]
    cell.record(all_done_ms=(time.perf_counter() - start) * 1000)
    for future in running:
        try:
            cell.add(future.result())
        except ProgramError as error:
            cell.fail(str(error))


def users(race: Race, args: argparse.Namespace) -> None:
    server, count = _server(race), args.users
    cores = min(count, len(machine.usable_cores()))
    pool = race.stack.enter_context(crowd.generators(server, cores))

    def processes(cell: Cell) -> None:
        with server.users(SCHEME, count) as entrants, ThreadPoolExecutor(count) as threads:
            start = time.perf_counter()
            running = [threads.submit(_enrol_command, *user, start) for user in entrants]
            times = [future.result() for future in running]
            for user in entrants:
                server.verify(user)
        cell.record(all_done_ms=max(times))
        for elapsed in times:
            cell.add(elapsed)

    race.add("threads", partial(crowd.release, server, pool), 3, scheme=SCHEME, users=count)
    race.add("processes", processes, scheme=SCHEME, users=count)
    with race.optional("prototypes"):
        prototype = Prototype(race.stack.enter_context(cosmian(race.folder("kms"))))
        step = partial(_prototype_crowd, prototype, count)
        race.add("prototypes", step, users=count)


def _enrol_command(invite: Path, home: Path, start: float) -> float:
    run([own_script("ska"), "enroll", invite, "--home", home], env=trial.child_environment())
    return (time.perf_counter() - start) * 1000


def _durable_writes(handles: list[int]) -> None:
    """The least that durability takes: overwrite part of a file, and sync its data."""
    for handle in handles:
        os.pwrite(handle, _STATE, 0)
        os.fdatasync(handle)


def _link(server: Target, issuer: Device, cell: Cell) -> None:
    with server.users(SCHEME, 1) as (user,), Device.enroll(*user) as newcomer:
        timed(partial(agree, issuer, newcomer))(cell)


def _syncs(server: Target, device: Device, cell: Cell) -> None:
    device.sync()  # Opens the connection, which has lapsed since the last round.
    with server.accounting() as spent:
        start = time.perf_counter()
        for _ in range(SYNCS):
            device.sync()
        elapsed = (time.perf_counter() - start) * 1000
    cell.add(elapsed / SYNCS, server_cpu_ms=spent["server_cpu_ms"] / SYNCS)


def keys(race: Race, _: argparse.Namespace) -> None:
    server = _server(race)
    alice, bob, hub = (_enrolled(race, server) for _ in range(3))
    folder = race.folder("floor")
    handles = [race.stack.enter_context((folder / name).open("wb")).fileno() for name in "ab"]
    race.add("key", timed(partial(agree, alice, bob), 1), 50, scheme=SCHEME)
    race.add("writes", timed(partial(_durable_writes, handles)), 50)
    _add_handshakes(race, 50)
    race.add("batch", timed(partial(agree, alice, bob, BATCH), BATCH), 20, scheme=SCHEME)
    race.add("link", partial(_link, server, hub), 5, scheme=SCHEME)
    race.add("sync", partial(_syncs, server, alice), scheme=SCHEME)
    with race.optional("kdc"):
        require(kerberos.PROGRAMS, kerberos.REMEDY)
        realm = race.stack.enter_context(kerberos.realm(race.folder("realm")))
        race.add("kdc", timed(partial(realm.fetch_tickets, TICKETS), TICKETS))

    command = partial(run, env=trial.child_environment())
    session = [own_script("ska"), "session", "--home", str(alice.home), "--peer", bob.name]
    race.add("session", timed(partial(command, session)), 6, scheme=SCHEME)
    race.add("python", timed(partial(command, [sys.executable, "-c", "pass"])), 6)


def entropy(race: Race, _: argparse.Namespace) -> None:
    sample = race.folder("entropy") / "sample.bin"
    # Seeded, since `entropy report` rightly fails a small share of good samples.
    sample.write_bytes(random.Random(0).randbytes(ENTROPY_BYTES))  # noqa: S311
    report = [own_script("entropy"), "report", str(sample)]
    race.add("entropy", timed(partial(run, report, env=trial.child_environment())))
    with race.optional("ea_non_iid"):
        assess = [locate("ea_non_iid"), sample.name, "8"]
        race.add("ea_non_iid", timed(partial(run, assess, cwd=sample.parent)), warm_up=False)
