"""Bugs to plant in the real code, which show that the simulation's checks can fail."""

from collections.abc import Callable
from typing import NamedTuple

from ska.device.home.contact import Contact
from ska.device.home.links import Links
from ska.protocol.tree import Link
from ska.server.admin.timekeeping import Readings
from ska.server.service import door
from ska.server.store.decisions import Decisions
from ska.server.store.records import Records


class Bug(NamedTuple):
    owner: object
    name: str
    spoil: Callable
    """Takes the real attribute, and returns the faulty one."""
    rule: str
    seed: int
    """One of the short form that catches it."""

    def plant(self, monkeypatch):
        monkeypatch.setattr(self.owner, self.name, self.spoil(getattr(self.owner, self.name)))


def _keeps_the_leaf(collect):
    return lambda link, *rest: (link, collect(link, *rest)[1])


def _tells_nobody(announce):
    def quietly(records, device, now):
        records.links.drop_of(device.id)
        announce(records, device, now)

    return quietly


def _moves_on_at_once(choose):
    def hastily(links, *rest, **options):
        links = links._replace(outgoing=None) if links.successor else links
        return choose(links, *rest, **options)

    return hastily


def _by_the_wall_clock(now):
    return lambda contact, clock: (read := now(contact, clock))._replace(server=read.wall)


BUGS = {
    "a collector keeps the leaf that it took": Bug(Link, "collect", _keeps_the_leaf, "P2", 2),
    "a revocation tells no peer": Bug(Records, "announce_revocation", _tells_nobody, "P12", 73),
    "an issuer leaves its link before the next is fetched": Bug(
        Links, "for_issuing", _moves_on_at_once, "P13", 55
    ),
    "a restore has no device state its links again": Bug(
        Decisions, "new_era", lambda _: lambda decisions: None, "P14", 35
    ),
    "a device goes by its own wall clock": Bug(Contact, "now", _by_the_wall_clock, "P13", 4),
    "the server erases on one reading of its clock": Bug(
        Readings, "surely_past", lambda _: property(lambda it: it.latest(0)), "P15", 5
    ),
    "the server ignores stamps": Bug(door, "_is_news", lambda _: lambda *_: False, "P17", 10),
}
