"""Each fault: bring it on, keep it until the load has met it, and end it."""

import time
from contextlib import suppress
from functools import partial

from ska.errors import SkaError
from ska.server import backup, restore
from tests.soak.hand import Failed
from tests.soak.world import LINK_LIFETIME

STEPS = (5, 600, 7200, 2 * 86_400)


class Faults:
    def __init__(self, world, ledger, operator, random, wait):
        """`operator` is a load that works only when told to."""
        self._world = world
        self._ledger = ledger
        self._operator = operator
        self._random = random
        self._wait = wait
        messages = ("dropped request", "dropped reply", "repeated message", "replayed message")
        on_sqlite, on_postgres = world.sites
        # With each, how often it comes. Those that take seconds are the rare ones.
        self._kinds = {
            "kill -9 of a server": (8, self._kill_server),
            "kill -9 of a device": (24, self._kill_device),
            "kill -9 of an agent": (8, self._kill_agent),
            **{order: (20, partial(self._meddle, order)) for order in messages},
            "full disk on devices": (8, partial(self._fill, world.home_disk, "StorageError")),
            "full disk on a server": (8, partial(self._fill, world.server_disk, "store away")),
            "clock step forward": (16, partial(self._step_clock, 1)),
            "clock step back": (16, partial(self._step_clock, -1)),
            "restart of Cosmian": (3, partial(self._restart, lambda: world.kms, "vault away")),
            "restart of PostgreSQL": (
                3,
                partial(self._restart, lambda: world.cluster.primary, "store away"),
            ),
            "failover of PostgreSQL": (3, world.cluster.fail_over),
            "rollback of SQLite": (3, partial(self._roll_back, on_sqlite)),
            "rollback of PostgreSQL": (2, partial(self._roll_back, on_postgres)),
            "restore of a backup": (3, self._restore),
            "replacement of a device": (8, self._replace),
            "outage": (6, partial(self._cut_off, 0)),
            "outage that outlasts the links": (0.5, partial(self._cut_off, LINK_LIFETIME)),
        }

    def plan(self, count):
        """Return one of each kind, and then each as often as its share says, in a seeded order."""
        turns = [
            (turn / share, kind)
            for kind, (share, _) in self._kinds.items()
            for turn in range(count)
        ]
        plan = [kind for _, kind in sorted(turns)[:count]]
        self._random.shuffle(plan)
        return plan

    def bring_on(self, kind):
        self._kinds[kind][1]()

    def _let_work(self, operations):
        counts = self._ledger.counts
        goal = counts["operations"] + operations
        self._wait(lambda: counts["operations"] >= goal, "the load to go on")

    def _insist(self, action, *arguments):
        def works():
            try:
                action(*arguments)
            except Failed as failure:
                self._ledger.failed(failure)
                return False
            return True

        self._wait(works, f"{action.__name__} {arguments} to work")

    def _kill_server(self):
        node = self._random.choice(self._world.sites).nodes[1]
        self._let_work(2)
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
        disk.fill(spare_blocks=self._random.randrange(8))
        self._let_work(10)
        before = failures[symptom]
        self._wait(lambda: disk.fill() or failures[symptom] > before, "the full disk to be felt")
        disk.free()

    def _step_clock(self, direction):
        clock = self._random.choice(list(self._world.clocks.values()))
        clock.set(direction * self._random.choice(STEPS))
        self._let_work(10)
        clock.set(0)

    def _restart(self, find, symptom):
        service, failures = find(), self._ledger.failures
        before = failures[symptom]
        self._random.choice((service.stop, service.kill))()
        self._wait(lambda: failures[symptom] > before, "the outage to be felt")
        service.start()

    def _cut_off(self, seconds):
        relay = self._random.choice(self._world.sites).relay
        relay.is_down, before = True, relay.turned_away
        self._wait(lambda: relay.turned_away >= before + 8, "the outage to be felt")
        time.sleep(seconds)
        relay.is_down = False

    def _settled(self, site):
        """A rollback or a restore voids open invites, so those are used first."""
        self._wait(lambda: len(site.enrolled) == len(site.invited), "enrolments")
        return site.enrolled

    def _roll_back(self, site):
        operator, names = self._operator, self._settled(site)
        witness, rekeyed = self._random.sample(names, 2)
        with site.going_back():
            self._insist(operator.rekey, site, rekeyed)
            self._let_work(20)
            # Either is a decision, whose stamp the witness then carries.
            site.server.group_add("spare", witness) or site.server.group_remove("spare", witness)
            self._insist(operator.sync, site, witness)
            # Until it halts, a store that went back does give its own end of a key again.
            with site.collecting:
                site.is_unsure = True

        def halts():
            with suppress(Failed):
                operator.sync(site, witness)
            with suppress(SkaError):
                return site.server.is_halted()

        self._wait(halts, "the server to halt")
        site.is_unsure = False
        self._let_work(10)
        self._confirm(site)
        for name in names:
            self._insist(self._take_back, site, name)

    def _take_back(self, site, name):
        """As the guide says: confirm each device that rekeyed since, once it has asked."""
        try:
            self._operator.sync(site, name)
        except Failed as failure:
            if str(failure) == "waiting":
                self._confirm(site)
            raise

    def _confirm(self, site):
        self._ledger.count("rejoins", len(site.server.confirm()))

    def _restore(self):
        site = self._random.choice(self._world.sites)
        self._settled(site)
        file = self._world.scratch / "store.backup"
        backup.write(site.server, file)
        self._let_work(10)
        assert restore.restore(site.path, file).suspended == 0
        file.unlink()

    def _replace(self):
        site = self._random.choice(self._world.sites)
        names = self._settled(site)
        at = self._random.randrange(1, len(names))
        name, peer = names[at], names[at - 1]
        self._insist(self._operator.agree, site, peer, name, 1)
        site.invite(name, replace=True)
        self._insist(self._operator.enrol, site, name)
        # The peer has pinned the old keys, and must take the new ones by itself.
        self._insist(self._operator.sync, site, peer)
        for pair in ((name, peer), (peer, name)):
            self._insist(self._operator.agree, site, *pair, 1)
