"""After a cut: recover as a user would, and hold the machines to what they had promised."""

import copy
import shutil
import time
from contextlib import suppress
from itertools import permutations

from ska.errors import SkaError
from ska.server import restore
from tests.power.disk import write_tree
from tests.power.secrets import found
from tests.power.site import DEVICES, MACHINES, Site

_BOOT_SECONDS = 30


def judge(mark, trees, scratch):
    """Yield what is wrong."""
    folders = {name: scratch / name for name in MACHINES}
    for name, tree in zip(MACHINES, trees, strict=True):
        files = (data for _, data in tree if data)
        if found(mark.promises.erased.get(name, ()), files):
            yield f"the files of {name} hold a secret that it had used up"
    try:
        for folder, tree in zip(folders.values(), trees, strict=True):
            write_tree(tree, folder)
        skew = mark.time + _BOOT_SECONDS - time.time()
        with Site(folders, copy.deepcopy(mark.promises), skew) as site:
            _check_alone(site)
            _recover(site)
            _check_decisions(site)
            _check_work(site)
    except (AssertionError, SkaError) as error:
        yield f"{type(error).__name__}: {error}".replace(f"{scratch}/", "")
    finally:
        for folder in folders.values():
            shutil.rmtree(folder)


def _gives(take, *arguments):
    with suppress(SkaError):
        return take(*arguments)
    return None


def _check_collected(site, collectors):
    def collect(name, peer, key_id):
        return (site.server() if name == "server" else site.device(name)).collect(peer, key_id)

    for key_id, (peer, name, _) in site.promises.collected.items():
        if name in collectors:
            assert not _gives(collect, name, peer, key_id), "a key is collected again"


def _check_alone(site):
    """With no server, nothing tells a home that it has gone back."""
    promises, site.online = site.promises, False
    owed = dict(promises.owed)
    for name, peer in sorted({each[:2] for each in promises.issued}):
        _gives(site.issue, name, peer, 1)
    for name, peer, _ in promises.owed.values():
        assert (name, peer) not in promises.refusing, "a device forgets a revocation"
    _check_collected(site, DEVICES)
    promises.owed, site.online = owed, True


def _recover(site):
    promises = site.promises
    if promises.unfinished == ("rotate",):
        # Nothing tells the operator to run it again, so the server must work without that.
        _check_work(site)
    if promises.unfinished:
        site.begin(*promises.unfinished)
        site.perform(*promises.unfinished)
    for name, file in sorted(promises.invited):
        site.begin("enrol", name, file)
        site.perform("enrol", name, file)
    if promises.needs_confirming:
        site.perform("confirm")
    if not promises.active:
        site.invite("alice", "first.invite")
        site.enrol("alice", "first.invite")


def _check_decisions(site):
    promises = site.promises
    devices = {each.name: each for each in site.server().devices()}
    for status, names in (("active", promises.active), ("revoked", promises.revoked)):
        for name in names:
            assert name in devices, f"the server has lost {name}"
            assert devices[name].status == status, f"{name} is {devices[name].status}"
    for name, group in promises.groups.items():
        assert group in devices[name].groups, "a change of groups is lost"
    assert promises.events <= site.events(), f"events are lost: {promises.events - site.events()}"
    if promises.has_backup:
        restore.check(site.path, site.backup)


def _check_work(site):
    promises = site.promises
    names = sorted(promises.active)
    for name in names:
        site.sync(name)
    for key_id, key in list(promises.owed.items()):
        site.take(key[1], key[0], {key_id: key})
    _check_collected(site, MACHINES)
    for name, peer in (*permutations(names, 2), *((name, "server") for name in names)):
        site.issue(name, peer, 1)
        site.take(peer, name, dict(promises.owed))
    for name in names:
        site.rekey(name)
        assert not (problems := site.device(name).status().problems), problems
    assert not site.server().is_halted(), "the server halts"
