"""The same work on a small deployment and on a large one."""

import argparse
import itertools
import os
import random
import time
from functools import partial
from pathlib import Path
from typing import Any

from bench import progress
from bench.baselines.parts import SCHEME
from bench.baselines.race import Race, timed
from bench.keys import agree
from bench.results import Cell
from ska import Device, SkaError
from ska.protocol.crypto.secret import Secret
from ska.server import Server
from ska.server.store.rows import HELD, THE_SERVER, LinkRow
from ska.server.throwaway import throwaway

SMALL = 10
HUB = "hub"
_ROWS_PER_COMMIT = 1000
_LINK_STATE_BYTES = 64


class Deployment:
    """A running server with `devices` devices, among them a hub with a link to each of `peers`."""

    def __init__(self, server: Server, scratch: Path, devices: int, peers: int) -> None:
        self._server, self._scratch = server, scratch
        self._names = (f"device{number}" for number in itertools.count())
        self._choice = random.Random(0).choice  # noqa: S311
        self._peers = list(itertools.islice(self._names, peers))
        self.hub = self._enrol(self._invite(HUB))
        for name in progress.track(self._peers, f"Linking {peers:,} peers"):
            with self._enrol(self._invite(name)) as peer:
                agree(self.hub, peer)
        self._fill(devices - peers - 1)

    def _invite(self, name: str) -> Path:
        return Path(self._server.invite(name, self._scratch / f"{name}.invite", scheme=SCHEME).file)

    def _enrol(self, invite: Path) -> Device:
        return Device.enroll(invite, invite.with_suffix(""))

    def _fill(self, count: int) -> None:
        """Store the rows that `count` more enrolments would leave, as copies of the hub's.

        Real enrolments would take many minutes for 100,000.
        """
        store, now = self._server.directory.store, int(time.time())
        store.unlock()
        with store.reading() as records:
            if (model := records.devices.named(HUB)) is None:
                raise SkaError("the hub enrolled, but the store has no record of it")
            identity, keys = records.devices.identity(model), records.devices.keys(model)
        expires = now + self._server.config.link_lifetime
        for done in progress.track(range(0, count, _ROWS_PER_COMMIT), "Filling the store"):
            with store.writing() as records:
                for _ in range(min(_ROWS_PER_COMMIT, count - done)):
                    # Random names and ids scatter the rows over the indexes, as real ones do.
                    device_id, name = os.urandom(len(model.id)), f"d{os.urandom(8).hex()}"
                    terms = model.read_terms()._replace(device_id=device_id, name=name)
                    row = model._replace(id=device_id, name=name, terms=terms.encode())
                    public = {device_id: identity._replace(device=device_id)}
                    records.devices.put([records.devices.holding(row, keys)], public)
                    link = LinkRow(device_id, THE_SERVER, 1, expires, fetched=HELD)
                    state = Secret(os.urandom(_LINK_STATE_BYTES))
                    records.links.rows.add(records.links.holding(link, state))
                    records.decisions.add(now, "enrolment", row)
                    records.audit.add(now, "invited", name)
                    records.audit.add(now, "enrolled", name)

    def enrolment(self, cell: Cell) -> None:
        invite = self._invite(next(self._names))
        timed(lambda: self._enrol(invite).close())(cell)

    def link(self, cell: Cell) -> None:
        with self._enrol(self._invite(next(self._names))) as newcomer:
            timed(partial(agree, self.hub, newcomer))(cell)

    def key(self, cell: Cell) -> None:
        with Device.open(self._scratch / self._choice(self._peers)) as peer:
            timed(partial(agree, self.hub, peer))(cell)

    def page(self, cell: Cell) -> None:
        # A full page at either size: the small store's names all come after these.
        after = self._choice(("d0", "d4", "d8", "dc"))
        timed(partial(self._server.devices, after=after, limit=SMALL))(cell)

    def invite(self, cell: Cell) -> None:
        timed(partial(self._invite, next(self._names)))(cell)

    def regroup(self, cell: Cell) -> None:
        name = self._choice(self._peers)
        timed(partial(self._server.group_add, "extra", [name]))(cell)
        self._server.group_remove("extra", [name])


def scale(race: Race, args: argparse.Namespace) -> None:
    for size, devices, peers in ("small", SMALL, SMALL), ("large", args.devices, args.peers):
        server, scratch = race.stack.enter_context(throwaway(workers=2))
        deployment = Deployment(server, scratch, devices, peers)
        race.stack.enter_context(deployment.hub)
        params: dict[str, Any] = {
            "scheme": SCHEME,
            "devices": max(devices, peers + 1),
            "peers": peers,
        }
        race.add(f"enrolment-{size}", deployment.enrolment, 3, **params)
        race.add(f"link-{size}", deployment.link, 3, **params)
        race.add(f"key-{size}", deployment.key, 30, **params)
        for name in ("page", "invite", "regroup"):
            race.add(f"{name}-{size}", getattr(deployment, name), 5, **params)
    # Or the first runs would wait for the kernel to write out the set-up.
    os.sync()
