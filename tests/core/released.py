"""Run by release 0.1 itself, to leave a server and a home for each way to cut a call short."""

import json
import sys
from contextlib import suppress
from pathlib import Path

OPERATIONS = "enrol", "lookup", "offer", "fetch", "renew", "wrap keys", "rekey"
CASES = [
    f"{operation.replace(' ', '-')}.{fate}"
    for operation in OPERATIONS
    for fate in ("answered", "unheard")
]


def make(folder):
    from ska import Device
    from ska.device.transport import Transport
    from ska.errors import Unavailable
    from ska.server import Server
    from ska.server.service import Service

    server = Server.init(folder / "server", "https://127.0.0.1:1")
    service, cutting, keys = Service(server), [], {}

    def exchange(_transport, request, _patience):
        for case in cutting:
            pending = json.loads((folder / case / "state/device.json").read_text())["pending"]
            if case.startswith(pending["operation"].replace(" ", "-")):
                if case.endswith("answered"):
                    service.answer(request)
                raise Unavailable("cut short")
        return service.answer(request).body

    def enrol(name):
        server.invite(name, folder / f"{name}.invite")
        return Device.enroll(folder / f"{name}.invite", folder / name)

    def cut_short(case, peer):
        device = None if case.startswith("enrol") else enrol(case)
        key = device and peer.session(case)
        keys[case] = key and [key.id, key.reveal().hex()]
        cutting.append(case)
        match case.partition(".")[0]:
            case "enrol":
                enrol(case)
            case "lookup" | "offer":
                device.session(peer.name)
            case "fetch":
                device.collect(peer.name, key.id)
            case "renew":
                (folder / case / "state/server.links").unlink()
                device.session()
            case _:
                device.rekey()

    Transport.exchange = exchange
    for case in CASES:
        with suppress(Unavailable):
            cut_short(case, enrol(f"{case}.peer"))
        cutting.clear()
    server.close()
    (folder / "keys.json").write_text(json.dumps(keys))


if __name__ == "__main__":
    make(Path(sys.argv[1]))
