"""A store that went back, as its operator sees it."""

from ska.common.addresses import free_port
from ska.server.store.tables import marks
from tests.harness import agree
from tests.harness.commands import refused, ska, ska_json
from tests.harness.transports import to_node
from tests.server.support import monitor, operate, reason, scrape, tls_client


def put_back(site, dump):
    with site.directory.store.database.writing() as cursor:
        for table, rows in dump.items():
            cursor.execute(f"DELETE FROM {table}")
            for row in rows:
                cursor.execute(f"INSERT INTO {table} VALUES ({marks(row)})", *row)


def test_a_witness_halts_every_node_until_the_operator_confirms(deploy):
    site = deploy("cosmian-postgres", nodes=2)
    site.configure(metrics=f"127.0.0.1:{free_port()}")
    site.start()
    alice, bob = site.enrol("alice"), site.enrol("bob")
    invite, earlier = site.invite("dave"), site.dump()
    carol = site.enrol("carol")
    operate(site, "revoke", "bob")
    assert ska_json("sync", "--home", alice.home)["problems"] == []
    put_back(site, earlier)
    assert scrape(site)["ska_halted",] == 0

    site.open(alice.home, transport=to_node(site, 1)).sync()

    assert scrape(site)["ska_halted",] == 1
    with tls_client(site) as client:
        assert client.get("/health").json() == monitor(site, "/health").json() == {"status": "ok"}
    assert "halted" in refused("enroll", invite, "--home", site.file())
    assert "halted" in refused("session", "--peer", "alice", "--home", bob.home)
    assert "has halted" in site.nodes[1].log.read_text()
    assert "confirm" in refused("sync", "--home", carol.home)
    listed = ska("devices", "--dir", site.path)
    assert ("has halted" in listed.stderr, "waiting" in listed.stdout) == (True, True)

    operate(site, "revoke", "bob")
    said = ska("confirm", "--all", "--dir", site.path).stdout
    assert "The halt is over" in said
    assert "confirmed by name: carol" in said
    assert operate(site, "confirm", "carol") == [{"name": "carol", "status": "active"}]
    assert ska_json("sync", "--home", carol.home)["problems"] == []
    agree(alice, carol)
    assert reason(bob.sync) == reason(site.use, invite) == "revoked"
    assert scrape(site)["ska_halted",] == 0
