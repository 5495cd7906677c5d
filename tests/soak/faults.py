"""Each fault: bring it on, keep it until the load has met it, and end it."""

import time
from contextlib import suppress
from functools import partial

from ska.errors import SkaError

STEPS = (5, 600, 7200, 2 * 86_400)


class Faults:
    def __init__(self, world, ledger, random, wait):
        self._world = world
        self._ledger = ledger
        self._random = random
        self._wait = wait
        messages = ("dropped request", "dropped reply", "repeated message", "replayed message")
        self.kinds = {
            "kill -9 of a server": self._kill_server,
            "kill -9 of a device": self._kill_device,
            "kill -9 of an agent": self._kill_agent,
            **{order: partial(self._meddle, order) for order in messages},
            "full disk on devices": partial(self._fill, world.home_disk, "StorageError"),
            "full disk on a server": partial(self._fill, world.server_disk, "store away"),
            "clock step forward": partial(self._step_clock, 1),
            "clock step back": partial(self._step_clock, -1),
            "restart of Cosmian": partial(self._restart, world.kms, "vault away"),
            "restart of PostgreSQL": partial(self._restart, world.postgres, "store away"),
        }

    def _let_work(self, operations):
        counts = self._ledger.counts
        goal = counts["operations"] + operations
        self._wait(lambda: counts["operations"] >= goal, "the load to go on")

    def _kill_server(self):
        node = self._random.choice(self._world.sites).nodes[1]
        node.kill()
        self._let_work(10)
        node.start()

    def _kill_device(self):
        hand = self._random.choice(self._world.hands[1:])
        delay = self._random.uniform(0, 0.003)
        self._wait(lambda: hand.busy.wait(1), "a device to be at work")
        process = hand.process
        time.sleep(delay)
        process.kill()
        self._wait(lambda: hand.process is not process, "the kill to be noticed")

    def _kill_agent(self):
        agent = self._world.sites[1].agent
        agent.stop(kill=True)
        agent.start()

    def _meddle(self, order):
        relay = self._random.choice(self._world.sites).relay
        # A device gives up after four tries, and leaves its call for the next process.
        relay.orders.extend([order] * self._random.choice((1, 2, 12)))
        self._wait(lambda: not relay.orders, "messages to meddle with")

    def _fill(self, disk, symptom):
        failures = self._ledger.failures
        # Otherwise SQLite would go on for a while in the space that its log already has.
        with (
            suppress(SkaError),
            self._world.sites[0].server.directory.store.database.reading() as cursor,
        ):
            cursor.query("PRAGMA wal_checkpoint(TRUNCATE)")
        # With a little room, a change to several files fails half way.
        disk.fill(spare_pages=self._random.randrange(8))
        self._let_work(10)
        before = failures[symptom]
        self._wait(lambda: disk.fill() or failures[symptom] > before, "the full disk to be felt")
        disk.free()

    def _step_clock(self, direction):
        clock = self._random.choice(list(self._world.clocks.values()))
        clock.set(direction * self._random.choice(STEPS))
        self._let_work(60)
        clock.set(0)

    def _restart(self, service, symptom):
        failures = self._ledger.failures
        before = failures[symptom]
        self._random.choice((service.stop, service.kill))()
        self._wait(lambda: failures[symptom] > before, "the outage to be felt")
        service.start()
