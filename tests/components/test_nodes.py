"""Two real nodes on one PostgreSQL database and one Cosmian KMS."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from ska.errors import Refused, Unavailable
from tests.components.load import Load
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
