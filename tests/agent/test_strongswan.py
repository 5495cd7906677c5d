"""Two real daemons, with ESP traffic between them."""

import os
import signal
import time

from tests.agent.ipsec import Gateway, connected
from tests.agent.network import pinging
from tests.agent.support import metric, wait_for
from tests.harness.commands import refused

REFRESHES = int(os.environ.get("SKA_TEST_REFRESHES", 5))
LONG = REFRESHES >= 100


def refreshes(gateway):
    """Those that reached the daemon, and those that it used. A retry may use a key twice."""
    installed = gateway.host.agent.log.read_text().count('"installed"')
    return min(installed, (gateway.folder / "log").read_text().count("using PPK for PPK_ID"))


def test_refreshes_keep_the_traffic_flowing(network):
    alice, bob = connected(network, period=5 if LONG else 1)
    with pinging(alice.host.space, bob.inner, interval=0.01) as pings:
        for _ in range(REFRESHES):
            before = refreshes(alice)
            wait_for(lambda: refreshes(alice) > before)  # noqa: B023
    print(f"{pings.lost} of {pings.sent} pings lost")
    # The responder sends on a new SA a moment before the initiator has it.
    assert pings.lost <= pings.sent / (1000 if LONG else 10)
    metrics = alice.host.get("/metrics").text
    installed = metric(metrics, 'strongswan_writes_total{connection="site",event="installed"}')
    assert installed >= REFRESHES
    wait_for(lambda: len(alice.sas()) == 1)


def test_a_revocation_ends_the_sas(network, record_property):
    alice, bob = connected(network, bob_dials=False)
    bob.host.agent.stop(kill=True)
    began = time.monotonic()
    network.site.server.revoke("bob")
    wait_for(lambda: not alice.sas(), seconds=40)  # Too soon for any timer.
    record_property("seconds", time.monotonic() - began)
    assert not any((alice.reaches(bob), bob.reaches(alice)))
    wait_for(lambda: "bob was revoked" in str(alice.status()))


def test_an_sa_that_rests_on_an_old_ppk_proves_nothing_and_is_ended(network):
    alice, bob = connected(network, period=600, max_age=606)
    wait_for(lambda: alice.status()["handshake"])
    # Bob's agent agrees the next key, but his daemon gets another.
    bob.host.agent.process.send_signal(signal.SIGSTOP)
    try:
        wrong = {"id": "ska-site", "type": "PPK", "data": os.urandom(32), "owners": ["site"]}
        bob.ask(lambda daemon: daemon.load_shared(wrong))
        before = alice.sas()
        alice.swanctl("--load-creds", "--file", alice.folder / "swanctl.conf")
        wait_for(lambda: not alice.status()["handshake"])
        # A plain rekey makes a new IKE SA, which still shows a PPK.
        alice.swanctl("--rekey", "--ike", "site")
        wait_for(lambda: alice.sas() != before)
        while alice.sas():
            assert not alice.status()["handshake"]
            time.sleep(0.05)
        assert not alice.reaches(bob)
        wait_for(lambda: "new PPK" in str(alice.status()["problem"]))
        assert alice.host.get("/health").status_code == 503
    finally:
        bob.host.agent.process.send_signal(signal.SIGCONT)


def test_it_recovers_from_a_restarted_daemon_and_closes_when_it_ends(network):
    alice, bob = connected(network, make_before_break="no", period=3)
    alice.kill()
    wait_for(lambda: "strongSwan is not at" in str(alice.status()["problem"]))
    alice.run_daemon()
    alice.load(bob)
    wait_for(lambda: alice.reaches(bob))

    alice.load(bob, required="no")
    wait_for(lambda: "ppk_required = yes" in str(alice.status()["problem"]) and not alice.sas())
    alice.load(bob)
    wait_for(lambda: alice.reaches(bob))

    alice.host.agent.stop(kill=True)
    alice.host.ska("agent", "--close")
    wait_for(lambda: not alice.sas())
    alice.host.run_agent()
    wait_for(lambda: alice.reaches(bob))
    assert alice.host.agent.stop() == 0
    wait_for(lambda: not alice.sas())
    assert not alice.reaches(bob)


def test_a_connection_that_could_come_up_without_a_ppk_is_refused(network):
    network.start()
    alice, bob = Gateway(network, "alice"), Gateway(network, "bob")
    alice.load(bob, required="no")
    alice.configure(bob)
    with alice.host.space.entered():
        assert "ppk_required = yes" in refused("agent", "--home", alice.host.home)
