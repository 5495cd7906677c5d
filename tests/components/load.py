import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ska.errors import Unavailable
from tests.components.support import home_of
from tests.harness.services import wait_for


class Load:
    """Threads that enrol, rekey and link without pause, and retry as a user would."""

    def __init__(self, site):
        self.site = site
        self.devices, self.keys, self.server_keys = [], [], []
        self.rounds = [0] * 3
        self._invites = [site.invite() for _ in range(60)]
        self._done = threading.Event()

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(len(self.rounds)) as pool:
            self._workers = [pool.submit(self._work, at) for at in range(len(self.rounds))]
            try:
                yield
            finally:
                self._done.set()
        for worker in self._workers:
            worker.result()

    def advance(self):
        """Return once every thread has finished a whole round that began after now."""
        goal = [done + 2 for done in self.rounds]

        def reached():
            for worker in self._workers:
                assert not worker.done(), worker.result()
            return all(done >= wanted for done, wanted in zip(self.rounds, goal, strict=True))

        wait_for(reached, "the load to advance")

    def _work(self, at):
        invites = self._invites[at :: len(self.rounds)]
        issuer = self._enrol(invites.pop())
        while not self._done.is_set():
            if invites:
                collector = self._enrol(invites.pop())
            retry(issuer.rekey)
            key = retry(issuer.session, collector.name)
            assert retry(collector.collect, issuer.name, key.id).reveal() == key.reveal()
            self.keys.append(key)
            self.server_keys.append((collector.name, retry(collector.session)))
            self.rounds[at] += 1

    def _enrol(self, invite):
        device = retry(self.site.use, invite, home_of(invite))
        self.devices.append(device)
        return device

    def check(self):
        for name, key in self.server_keys:
            assert self.site.server.collect(name, key.id).reveal() == key.reveal()
        keys = self.keys + [key for _, key in self.server_keys]
        assert len({key.id for key in keys}) == len({key.reveal() for key in keys}) == len(keys)
        for device in self.devices:
            device.rekey()
            self.site.agree_with_server(device)
            seen = [event.event for event in self.site.server.audit(device=device.name)]
            # "caught up" would mean that a reply left before its commit.
            assert set(seen) == {"invited", "enrolled", "rekeyed"}


def retry(action, *arguments):
    def attempt():
        try:
            return [action(*arguments)]
        except Unavailable:
            return None

    return wait_for(attempt, "the service to come back")[0]
