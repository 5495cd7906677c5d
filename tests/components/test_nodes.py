"""Two real nodes on one PostgreSQL database and one Cosmian KMS."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

from ska.errors import Refused, Unavailable
from tests.components.support import home_of, name_in
from tests.harness import Deployment, agree
from tests.harness.services import Postgres, wait_for
from tests.harness.transports import Through, post, to_node

ROUNDS = 4


@pytest.fixture(scope="module")
def database():
    with Postgres() as running:
        yield running


@pytest.fixture(scope="module")
def site(kms, database, tmp_path_factory):
    options = {"kms": kms.config, "database": database.create_database()}
    with Deployment(tmp_path_factory.mktemp("nodes"), nodes=2, **options) as deployment:
        yield deployment.start()


def count(site, sql, *parameters):
    return site.query(sql, *parameters)[0][0]


def race(site, name, *contenders):
    """Return each one's result or refusal. All have read the device's row before any may write."""
    waiting = (
        "SELECT COUNT(*) FROM pg_stat_activity"
        " WHERE datname = current_database() AND wait_event_type = 'Lock'"
    )

    def attempt(contender):
        try:
            return contender()
        except Refused as refusal:
            return refusal

    with ThreadPoolExecutor(len(contenders)) as pool:
        with site.directory.store.database.writing() as cursor:
            cursor.execute("UPDATE devices SET counter = counter WHERE name = ?", name)
            outcomes = pool.map(attempt, contenders)
            wait_for(lambda: count(site, waiting) == len(contenders), "both nodes to reach the row")
        return list(outcomes)


def winner(outcomes, reason):
    [lost] = [outcome for outcome in outcomes if isinstance(outcome, Refused)]
    assert lost.reason == reason
    return 1 - outcomes.index(lost)


def counter(site, device):
    return count(site, "SELECT counter FROM devices WHERE name = ?", device.name)


def offers(site, device):
    sql = "SELECT COUNT(*) FROM links JOIN devices d ON d.id = issuer WHERE name = ?"
    return count(site, sql + " AND collector <> ''", device.name)


def test_devices_on_different_nodes_link(site):
    alice, bob = (site.enrol(transport=to_node(site, node)) for node in (0, 1))
    agree(alice, bob)
    agree(bob, alice)


def test_one_invite_raced_on_both_nodes_has_one_winner(site):
    for _ in range(ROUNDS):
        invite = site.invite()
        contenders = (partial(site.use, invite, transport=to_node(site, node)) for node in (0, 1))
        outcomes = race(site, name_in(invite), *contenders)
        site.agree_with_server(outcomes[winner(outcomes, "spent")])


def test_one_request_raced_on_both_nodes_takes_effect_once(site):
    peer, invite = site.enrol(), site.invite()
    raced = []

    def send(request):
        answers = race(
            site, name_in(invite), *(partial(post, site, request, node) for node in (0, 1))
        )
        raced.append(request)
        # Each is sealed afresh. The device goes on only if both hold the one reply.
        return answers[len(raced) % 2]

    device = site.use(invite, transport=Through(send))
    for _ in range(3):
        device.rekey()
    key = device.session(peer.name)
    assert counter(site, device) == len(raced) - 1 >= 8
    assert offers(site, device) == 1
    assert peer.collect(device.name, key.id).reveal() == key.reveal()


def test_two_calls_at_one_counter_on_both_nodes_have_one_winner(site):
    peer = site.enrol()
    for _ in range(ROUNDS):
        device = site.enrol()
        peer.renew(device.name)
        device.collect(peer.name, peer.session(device.name).id)
        clone = shutil.copytree(device.home, f"{device.home}-clone")
        twins = [
            site.open(home, transport=to_node(site, at))
            for at, home in enumerate((device.home, clone))
        ]
        outcomes = race(site, device.name, *(partial(each.session, peer.name) for each in twins))
        key = outcomes[winner(outcomes, "cloned")]
        assert offers(site, device) == 1
        assert peer.collect(device.name, key.id).reveal() == key.reveal()


def test_a_device_moves_to_the_next_node(site):
    before, invite = site.enrol(), site.invite()
    before.rekey()
    site.nodes[0].kill()
    try:
        before.rekey()
        agree(site.use(invite, home_of(invite)), before)
    finally:
        site.nodes[0].start()


def test_the_database_away_is_a_retryable_error(site, database):
    device, peer, invite = site.enrol(), site.enrol(), site.invite()
    agree(device, peer)
    database.stop()
    try:
        agree(device, peer)
        for attempt in (device.rekey, lambda: site.use(invite, home_of(invite))):
            with pytest.raises(Unavailable, match=r"cannot reach its store.*try again"):
                attempt()
    finally:
        database.start()
    agree(device, site.use(invite, home_of(invite)))
    assert all(database.password not in node.log.read_text() for node in site.nodes)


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


def test_nodes_killed_under_load_lose_no_device_and_repeat_no_key(site):
    load = Load(site)
    with load.running():
        for node in site.nodes:
            load.advance()
            node.kill()
            try:
                load.advance()
            finally:
                node.start()
    load.check()


def test_database_restarts_under_load_lose_no_device_and_repeat_no_key(site, database):
    load = Load(site)
    with load.running():
        for end in (database.stop, database.kill):
            load.advance()
            end()
            database.start()
        load.advance()
    load.check()
