"""Two enrolled devices with an open link, to key the two ends of a connection."""

from collections.abc import Iterator
from contextlib import contextmanager

from bench.tls.ends import Keying
from ska import Device
from ska.server.throwaway import throwaway


@contextmanager
def linked_pair() -> Iterator[tuple[Keying, Keying]]:
    """The issuer and the collector. Their key server stays up, to renew the link in a long run."""
    with throwaway() as (server, scratch):
        for name in "alice", "bob":
            invite = server.invite(name, scratch / f"{name}.invite")
            Device.enroll(invite.file, scratch / name).close()
        with Device.open(scratch / "alice") as alice, Device.open(scratch / "bob") as bob:
            bob.collect("alice", alice.session("bob").id)
        yield Keying(scratch / "alice", "bob"), Keying(scratch / "bob", "alice")
