"""What is recorded. A story is a list of scenes, and a scene is a title and some commands.

A scene with no title sets the stage, and the power does not fail during it.
"""

from contextlib import contextmanager

from tests.fleet.support import DAY
from tests.power.site import replacing_sync


def issuing(name, peer, count=2):
    return ("renew", name, peer), ("issue", name, peer, count)


def agreeing(name, peer):
    return *issuing(name, peer), ("collect", peer, name)


def enrolling(name):
    return ("invite", name, f"{name}.invite"), ("enrol", name, f"{name}.invite")


PAIR = None, ("init",), *enrolling("alice"), *enrolling("bob")
REVOCATION = "revocation", ("revoke", "bob"), ("sync", "alice"), ("knock", "bob")

STORIES = {
    "short": [
        (None, ("init",), *enrolling("bob"), ("invite", "alice", "alice.invite")),
        ("enrolment", ("enrol", "alice", "alice.invite")),
        ("issuing", *issuing("alice", "bob")),
        ("collecting", ("collect", "bob", "alice")),
        ("rekey", ("rekey", "alice")),
        ("revocation", ("revoke", "bob")),
    ],
    "life": [
        ("init", ("init",)),
        ("enrolment", *enrolling("alice"), *enrolling("bob")),
        ("issuing", *issuing("alice", "bob"), *issuing("alice", "server")),
        ("collecting", ("collect", "bob", "alice"), ("collect", "server", "alice")),
        ("issuing", ("issue", "alice", "bob", 1), *issuing("bob", "alice")),
        ("sync", ("sync", "alice")),
        ("collecting", ("collect", "bob", "alice"), ("collect", "alice", "bob")),
        ("rekey", ("rekey", "bob"), *issuing("bob", "alice")),
        (None, ("wait", DAY + 3600)),
        ("rekey", ("sync", "alice")),
        ("groups", ("join", "alice", "hubs")),
        ("rotation", ("rotate",)),
        (
            "replacement",
            ("invite", "bob", "again.invite", True),
            ("enrol", "bob", "again.invite"),
            *issuing("bob", "server"),
            ("sync", "alice"),
        ),
        (None, *agreeing("alice", "bob")),
        REVOCATION,
    ],
    "disaster": [
        (*PAIR, *agreeing("alice", "bob"), *agreeing("alice", "server")),
        ("backup", ("back_up",)),
        (None, ("rekey", "alice")),
        ("restore", ("restore",)),
        (None, ("damage",)),
        ("restore", ("restore",)),
        ("rejoin", ("confirm",), ("sync", "alice"), ("sync", "bob")),
    ],
    "upgrade": [
        (None, ("unpack",)),
        ("migration", ("migrate", "server"), ("migrate", "alice"), ("migrate", "bob")),
        ("migration", ("sync", "alice"), ("sync", "bob"), ("issue", "alice", "bob", 1)),
    ],
    "kills": [
        (*PAIR, *agreeing("alice", "bob")),
        *(("after a kill", ("kill", n, "sync", "alice"), ("sync", "alice")) for n in range(4)),
        ("after a kill", ("kill", 0, "issue", "alice", "bob", 1), ("issue", "alice", "bob", 1)),
    ],
    "controls": [
        PAIR,
        ("a commit with no sync", *issuing("alice", "bob")),
        (None, ("collect", "bob", "alice")),
        ("issuing with no sync", ("issue", "alice", "bob", 1)),
        (None,),
        ("collecting with no sync", ("collect", "bob", "alice")),
        (None,),
        ("a vault's key with no sync", ("rotate",)),
    ],
}


def _without_first_sync(_):
    return replacing_sync(0, lambda: None)


@contextmanager
def _without_commit_sync(site):
    """With a write-ahead log, `NORMAL` leaves out the one sync that ends each commit."""
    writer = site.server().directory.store.database._writer
    writer.execute("PRAGMA synchronous = NORMAL")
    yield
    writer.execute("PRAGMA synchronous = FULL")


CONTROLS = {
    "a commit with no sync": (_without_commit_sync, ["has no live link"]),
    "issuing with no sync": (_without_first_sync, ["issued again", "files of alice hold"]),
    "collecting with no sync": (_without_first_sync, ["collected again", "files of bob hold"]),
    "a vault's key with no sync": (_without_first_sync, ["vault.json"]),
}
"""The scenes that lack one sync: how it is left out, and what the judge must then find."""
