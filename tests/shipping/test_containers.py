"""The images, with the commands of docs/guides/containers.md and the volumes of the Compose file.

Compose reads its file. This test stands in for the engine, and Debian's PostgreSQL for that image.
"""

import json
import re
import shlex
import subprocess
from contextlib import ExitStack

import pytest

from tests.agent.network import join, namespace
from tests.harness.machines import GUIDES
from tests.harness.services import CACHE, ROOT, Postgres, wait_for
from tests.shipping.debian import run
from tests.shipping.images import Container, built

pytestmark = pytest.mark.timeout(1200)
SOCKETS = "/run/postgresql"


class Database(Postgres):
    """As the Compose file has it: the database `ska` on a socket, with no password."""

    def __init__(self):
        super().__init__(5432)
        (self.directory / "data/pg_hba.conf").write_text(
            "local all all trust\nhost all all 127.0.0.1/32 trust\n"
        )
        self.sockets = self.directory / "sockets"
        self.sockets.mkdir()
        self.sockets.chmod(0o777)

    def spawn(self, **streams):
        argv = [self.programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-k", self.sockets]
        return subprocess.Popen(argv, **streams, **self.identity)


def services():
    compose = CACHE / "compose-5/bin/docker-compose", "-f", ROOT / "deploy/compose.yaml"
    return json.loads(run(*compose, "--profile=*", "config", "--format=json"))["services"]


def in_the_guide(start):
    """Return the rest of the words of the guide's command that starts so."""
    text = (GUIDES / "containers.md").read_text().replace("\\\n", "")
    return shlex.split(re.search(rf"{start} ((?:'[^']*'|[^\n`<>])*)", text)[1])


@pytest.fixture(scope="module")
def images(clone, tmp_path_factory):
    with built(clone, tmp_path_factory.mktemp("images")) as found:
        yield found


def test_two_nodes_and_an_agent_run_unprivileged_and_report_their_health(images, tmp_path):
    described = services()
    [socket] = (each for each in described["database"]["volumes"] if each["target"] == SOCKETS)
    with ExitStack() as stack:
        host = stack.enter_context(namespace())
        with stack.enter_context(namespace()).entered():
            database = stack.enter_context(Database())
            database.sql("CREATE DATABASE ska")
        (tmp_path / socket["source"]).symlink_to(database.sockets)

        def service(name):
            image = images[described[name]["image"]]
            mounts = {
                each["target"]: (
                    image.volume(tmp_path / each["source"], each["target"]).resolve(),
                    "ro" if each.get("read_only") else "rw",
                )
                for each in described[name]["volumes"]
            }
            return Container(image, stack.enter_context(namespace()), mounts, tmp_path / "logs")

        def device(name):
            image, home = images["ska-agent"], "/var/lib/ska"
            mounts = {home: (image.volume(tmp_path / name, home), "rw")}
            container = Container(image, host, mounts, tmp_path / "logs")
            container.ska("enroll", "-", input=operator.ska("invite", name, "-o", "-"))
            return container

        operator, a, b = map(service, ("operator", "a", "b"))
        init = shlex.join(in_the_guide("run --rm operator init"))
        for number, (name, node) in enumerate({"a": a, "b": b}.items()):
            join(host, f"10.9.{number}.1", node.space, f"10.9.{number}.2", f"to{number}")
            [port] = described[name]["ports"]
            published = f"ska.example.org:{port['published']}"
            assert published in init
            init = init.replace(published, f"10.9.{number}.2:{port['target']}")

        make_key = in_the_guide("--entrypoint sh operator")
        operator.run("sh", *make_key)
        with pytest.raises(AssertionError, match="File exists"):
            operator.run("sh", *make_key)
        operator.ska("init", *shlex.split(init))
        assert a.health()[0] != 0
        stack.enter_context(a)
        stack.enter_context(b)
        assert "authorities" in operator.run("tar", *in_the_guide("--entrypoint tar operator"))
        assert "authorities" not in a.run("find", "/home/ska", "/etc/ska", "/var/lib/ska-server")

        alice = stack.enter_context(device("alice"))
        for container in a, b, alice:
            assert set(container.main_process().uids()) == {10001}
        a.kill()
        bob = device("bob")
        alice.ska(*in_the_guide("docker exec agent ska"))
        curl = "cd /var/lib/ska/router; curl -sS --cacert ca.pem --cert cert.pem --key key.pem"
        reply = alice.run("sh", "-c", f"{curl} https://127.0.0.1:8014/api/v1/keys/bob/enc_keys")
        [key] = json.loads(reply)["keys"]
        collected = bob.ska("session", "--peer", "alice", "--id", key["key_ID"])
        assert key["key"] in collected

        operator.ska("revoke", "alice")
        wait_for(lambda: "revoked" in alice.health()[1], "the agent to hear of it")
        assert alice.health()[0] != 0
        database.stop()
        wait_for(lambda: "failing" in b.health()[1], "the node to miss its store")
        assert b.health()[0] != 0
        for container in alice, b:
            container.main_process().terminate()
            assert container.process.wait(60) == 0
            container.process = None
