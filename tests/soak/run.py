"""One soak, from the first enrolment to the verdict."""

import json
import statistics
import sys
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from random import Random

from ska.server import rotation
from tests.harness.services import wait_for
from tests.soak.faults import Faults
from tests.soak.hand import Failed
from tests.soak.load import LOCKOUTS, Ledger, Load
from tests.soak.world import LINK_LIFETIME

FOUNDERS = 2
FAULTS_PER_ROTATION = 10
MAX_GROWTH_MIB = 4
COUNTED = "operations", "issued", "agreed", "rekeys", "rejoins", "rotations"


def soak(world, keys, fault_count):
    started, ledger, random = time.monotonic(), Ledger(), Random(world.seed)
    loads = [Load(world, ledger, hand, Random(random.random())) for hand in world.hands]
    operator = Load(world, ledger, world.spare_hand, Random(random.random()))
    for site in world.sites:
        for name in site.names[:FOUNDERS]:
            site.invite(name)
            loads[0].enrol(site, name)
        site.start_agent()
    # The others enrol among the faults of the first third.
    waiting = [(site, name) for site in world.sites for name in site.names[FOUNDERS:]]
    random.shuffle(waiting)
    per_fault = -(-len(waiting) // max(fault_count // 3, 1))
    arrivals, hurry, done = deque(), threading.Event(), threading.Event()
    memory, seconds = [], Counter()

    with ThreadPoolExecutor(len(loads)) as pool:
        running = [pool.submit(load.run, arrivals, hurry, done) for load in loads]

        def wait(condition, what):
            hurry.set()
            wait_for(
                lambda: any(each.result() for each in running if each.done()) or condition(), what
            )
            hurry.clear()

        faults = Faults(world, ledger, operator, random, wait)
        plan = faults.plan(fault_count)
        try:
            for number, kind in enumerate(plan, 1):
                print(f"{number}/{fault_count} {kind}", file=sys.stderr, flush=True)
                began = time.monotonic()
                for site, name in waiting[(number - 1) * per_fault : number * per_fault]:
                    site.invite(name)
                    arrivals.append((site, name))
                faults.bring_on(kind)
                goal = max(keys * number / fault_count, ledger.counts["agreed"] + 1)
                wait(lambda goal=goal: ledger.counts["agreed"] >= goal, "keys to flow again")
                seconds[kind] += time.monotonic() - began
                if number % FAULTS_PER_ROTATION == 0:
                    for site in world.sites:
                        rotation.rotate(site.server)
                        ledger.count("rotations")
                memory.append(world.memory())
            wait(lambda: all(len(s.enrolled) == len(s.names) for s in world.sites), "enrolments")
        finally:
            done.set()
            hurry.set()
        for each in running:
            each.result()

    locked_out = [
        name for site in world.sites for name in site.names if not _works(loads[0], site, name)
    ]
    report = {
        "seed": world.seed,
        "seconds": round(time.monotonic() - started),
        "devices": sum(len(site.enrolled) for site in world.sites),
        "faults": dict(Counter(plan)),
        "seconds_by_fault": {kind: round(spent, 1) for kind, spent in seconds.most_common()},
        **{key: ledger.counts[key] for key in COUNTED},
        "repeated": ledger.counts["repeated"],
        "mismatched": ledger.counts["mismatched"],
        "locked_out": locked_out,
        "refusals": dict(ledger.failures),
        "exceptions": _exceptions(world),
        "memory_mib": _halfway_and_end(memory),
    }
    return report | {"problems": _problems(report)}


def _works(load, site, name):
    """Rekey, and agree with the server and with a peer both ways. Old links may linger a while."""
    peer = site.names[site.names.index(name) - 1]
    deadline = time.monotonic() + 6 * LINK_LIFETIME
    while True:
        try:
            load.rekey(site, name)
            load.rekey(site, peer)
            for pair in ((name, "server"), (name, peer), (peer, name)):
                load.agree(site, *pair, 1)
        except Failed:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.5)
        else:
            return True


def _exceptions(world):
    """What servers and agents logged that is not one of SKA's own errors."""
    found = Counter()
    for log in world.scratch.glob("*.log"):
        for line in log.read_text().splitlines():
            if line.startswith("Traceback"):
                found[f"{log.stem}: traceback"] += 1
            elif '"exception"' in line:
                entry = json.loads(line)
                found[f"{log.stem}: {entry['exception']} {entry['stack'][-1].strip()}"] += 1
    return dict(found)


def _halfway_and_end(samples):
    tenth = max(len(samples) // 10, 1)
    parts = samples[len(samples) // 2 :][:tenth], samples[-tenth:]
    return {
        name: [round(statistics.median(sample[name] for sample in part), 1) for part in parts]
        for name in samples[0]
    }


def _problems(report):
    problems = [
        key for key in ("repeated", "mismatched", "locked_out", "exceptions") if report[key]
    ]
    problems += [f"a device was refused: {each}" for each in LOCKOUTS if each in report["refusals"]]
    for name, (halfway, end) in report["memory_mib"].items():
        if end - halfway > MAX_GROWTH_MIB:
            problems.append(f"memory of {name} grew")
    return problems
