"""The work that goes on through the faults, and the ledger that judges it."""

import threading
from collections import Counter, deque
from contextlib import suppress

from tests.soak.hand import Failed

NEIGHBOURS = 3
BATCHES = (1, 1, 10, 100, 1000)
LOCKOUTS = ("cloned", "stale", "ahead", "spent", "revoked", "AuthenticationFailed")


class Ledger:
    def __init__(self):
        self._lock = threading.Lock()
        self._issued = {}
        self._seen = set()
        self._collected = set()
        self.counts = Counter()
        self.failures = Counter()

    def issued(self, keys):
        with self._lock:
            for key_id, key in keys:
                self.counts["repeated"] += key in self._seen or key_id in self._issued
                self._seen.add(key)
                self._issued[key_id] = key
            self.counts["issued"] += len(keys)

    def collected(self, ids, keys):
        with self._lock:
            for key_id, (_, key) in zip(ids, keys, strict=True):
                self.counts["repeated"] += key_id in self._collected
                self.counts["agreed" if key == self._issued[key_id] else "mismatched"] += 1
                self._collected.add(key_id)

    def count(self, what, times=1):
        with self._lock:
            self.counts[what] += times

    def failed(self, failure):
        with self._lock:
            self.failures[str(failure)] += 1


class Load:
    """One hand's share. Any hand works on any home, so processes race for the same files."""

    def __init__(self, world, ledger, hand, random):
        self._world = world
        self._ledger = ledger
        self._hand = hand
        self._random = random
        self._earlier = deque(maxlen=20)

    def run(self, arrivals, hurry, done):
        while not done.is_set():
            # A trickle, unless a fault waits for it, so that a restart has the core to itself.
            hurry.wait(1)
            try:
                self._step(arrivals)
            except Failed as failure:
                self._ledger.failed(failure)
                done.wait(0.02)
            self._ledger.count("operations")

    def enrol(self, site, name):
        self._hand.order("enrol", site.home(name), str(site.invite_file(name)))
        if name not in site.enrolled:
            site.enrolled.append(name)

    def sync(self, site, name):
        self._hand.order("sync", site.home(name))

    def rekey(self, site, name):
        self._hand.order("rekey", site.home(name))
        self._ledger.count("rekeys")

    def agree(self, site, issuer, collector, count):
        keys = site.issue(self._hand, issuer, collector, count)
        self._ledger.issued(keys)
        ids = [key_id for key_id, _ in keys]
        self._random.shuffle(ids)
        self._earlier.append((site, collector, issuer, ids))
        self._collect(*self._earlier[-1])

    def _collect(self, site, collector, issuer, ids):
        self._ledger.collected(ids, site.collect(self._hand, collector, issuer, ids))

    def _step(self, arrivals):
        random, arrival = self._random, None
        with suppress(IndexError):
            arrival = arrivals.popleft()
        if arrival:
            try:
                return self.enrol(*arrival)
            except Failed:
                arrivals.append(arrival)
                raise
        site = random.choice(self._world.sites)
        names, draw = list(site.enrolled), random.random()
        # The first device has the agent, and gets more than its share.
        at = 0 if random.random() < 0.1 else random.randrange(len(names))
        if draw < 0.05:
            return self.rekey(site, names[at])
        if draw < 0.15 and self._earlier:
            # If that collection worked, this one must not.
            with suppress(Failed):
                self._collect(*random.choice(self._earlier))
            return None
        pair = [names[at], names[(at + random.randint(1, NEIGHBOURS)) % len(names)]]
        random.shuffle(pair)
        if draw < 0.3 or pair[0] == pair[1]:
            pair[1] = "server"
        return self.agree(site, *pair, random.choice(BATCHES))
