"""Store today's formats as a new fixture: `python -m tests.formats.make tests/formats/vN`.

Run it when a format's version changes. A released fixture is never made again. All its keys
are throwaway, and public.
"""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from ska import Device
from ska.common.addresses import free_port
from ska.errors import Unavailable
from ska.server import Server
from ska.server.throwaway import ServerProcess
from tests.harness import agree
from tests.harness.commands import ska_json


def make(folder):
    url = f"https://127.0.0.1:{free_port()}"
    with (
        Server.init(folder / "server", url, authority=folder / "authority.key") as server,
        ServerProcess(server.path, url) as process,
    ):
        invites = {name: folder / f"{name}.invite" for name in ("alice", "bob", "carol", "dave")}
        for name, file in invites.items():
            server.invite(name, file, role="admin" if name == "bob" else None)
        alice, bob, _ = (
            Device.enroll(invites[name], folder / name) for name in ("alice", "bob", "dave")
        )
        server.group_add("hubs", ["alice"])
        server.group_allow("hubs", "spokes")
        server.group_lifetime("spokes", 86_400)
        server.token("spoke", folder / "spoke.token", uses=2, groups=["spokes"])
        server.revoke("dave")
        taken = agree(alice, bob)
        keys = {"held": alice.session("bob"), "offered": bob.session("alice")}
        keys |= {"server": alice.session(), "taken": taken}
        ska_json("consumer", "router", "--home", alice.home, "-o", folder / "router")
        ska_json("backup", "--dir", server.path, "-o", folder / "store.backup")
        process.stop()
        with suppress(Unavailable):
            bob.rekey()
    process.log.unlink()
    expected = {name: [key.id, key.reveal().hex()] for name, key in keys.items()}
    (folder / "expected.json").write_text(json.dumps(expected | {"time": time.time()}, indent=1))
    bench = [Path(sys.executable).with_name("bench"), "stages", "--runs", "3", "--scheme", "hybrid"]
    # A result file records the folder that its run began in.
    subprocess.run([*bench, "-o", folder.absolute() / "results.json"], cwd="/", check=True)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
