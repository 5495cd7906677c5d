"""Whatever the real 0.1 had left pending settles, with its saved bytes, and costs no invite."""

import json
import shutil
import subprocess
from base64 import b64decode
from types import SimpleNamespace

import pytest

from ska import Device
from ska.errors import KeyUnavailable, Refused, StorageError
from ska.protocol import messages
from ska.protocol.messages import Kind
from ska.server import Server
from ska.server.service.answers import Service
from ska.server.store import migrations
from tests.core import released
from tests.core.support import state_of
from tests.fleet.support import DAY, MINUTE
from tests.harness import Clock, agree
from tests.harness.services import CACHE
from tests.harness.transports import Through

PYTHON = CACHE / "release-0.1.0/bin/python"


@pytest.fixture(scope="module")
def left(tmp_path_factory):
    if not PYTHON.exists():
        pytest.skip("release 0.1.0 is not installed; run .ci/setup.d/agent.sh")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run([PYTHON, "-I", released.__file__, folder], check=True)
    return folder


@pytest.fixture
def upgraded(left, tmp_path):
    folder, clock, sent = shutil.copytree(left, tmp_path / "site"), Clock(), []
    with Server.open(folder / "server", clock=clock) as server:
        service = Service(server.directory)

        def way(name):
            def carry(request):
                door = service.door
                visit = (door.open_without_pass if door.lacks_pass(request) else door.open)(request)
                sent.append((visit.letter.message, state_of(folder / name)))
                return service.answer(request).body

            return {"clock": clock, "transport": Through(carry)}

        yield SimpleNamespace(
            folder=folder,
            clock=clock,
            sent=sent,
            server=server,
            open=lambda name: Device.open(folder / name, **way(name)),
            enrol=lambda name: Device.enroll(folder / f"{name}.invite", folder / name, **way(name)),
        )


def test_after_a_failed_migration_the_old_release_works_on(left, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise StorageError("the disk is full")

    path = shutil.copytree(left / "server", tmp_path / "server")
    with monkeypatch.context() as patch:
        patch.setattr(migrations.Copier, "copy", fill_the_disk)
        with pytest.raises(StorageError, match="full"):
            Server.open(path)
    invite = "invite", "late", "--dir", path, "-o", tmp_path / "late.invite"
    subprocess.run([PYTHON, "-I", "-m", "ska", *invite], check=True, capture_output=True)
    with Server.open(path) as server:
        assert [each.status for each in server.devices(prefix="late")] == ["invited"]


def saved_request(home):
    return b64decode(json.loads((home / "state/device.json").read_text())["pending"]["request"])


@pytest.mark.parametrize("case", released.CASES)
def test_a_pending_call_settles_with_its_saved_bytes(upgraded, case):
    site, saved = upgraded, saved_request(upgraded.folder / case)
    device = site.enrol(case) if case.startswith("enrol") else site.open(case)
    assert device.sync().problems == []
    messages_sent = [message for message, _ in site.sent]
    assert (messages_sent[0], messages_sent.count(saved)) == (saved, 1)
    status, own = device.status(), state_of(device.home)
    assert (status.pending_call, status.problems) == (None, [])
    assert all((own.recovery.sealed_pass, own.recovery.ticket, own.identity))

    peer = site.open(f"{case}.peer")
    if key := json.loads((site.folder / "keys.json").read_text())[case]:
        assert device.collect(peer.name, key[0]).reveal().hex() == key[1]
        with pytest.raises(KeyUnavailable, match="already collected"):
            device.collect(peer.name, key[0])
    for _ in range(2):
        agree(device, peer), agree(peer, device)
        key = device.session()
        assert site.server.collect(case, key.id).reveal() == key.reveal()
        device.rekey()
    assert not {"cloned home", "stale home"} & {each.event for each in site.server.audit()}


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_migrated_home_has_its_pass_and_ticket_before_any_rekey(upgraded, by_hand):
    site, name = upgraded, "lookup.unheard.peer"
    device = site.open(name)
    site.clock.advance(MINUTE if by_hand else 2 * DAY)
    device.rekey() if by_hand else device.sync()
    [before] = [
        own for message, own in site.sent if messages.unverified_header(message).kind is Kind.REKEY
    ]
    assert before.recovery.sealed_pass
    assert before.recovery.ticket


def test_the_ticket_of_a_migrated_home_lets_it_rejoin(upgraded):
    site, name = upgraded, "lookup.unheard.peer"
    device = site.open(name)
    device.sync()
    shutil.copytree(device.home, site.folder / "copy")
    device.rekey()
    with pytest.raises(Refused, match="asked to rejoin"):
        site.open("copy").sync()
    site.server.confirm([name])
    (copy := site.open("copy")).sync()
    agree(copy, site.open("lookup.unheard"))


def test_an_enrolment_that_was_cut_short_before_its_certificate_was_saved_finishes(upgraded):
    (upgraded.folder / "enrol.unheard/state/tls.pem").unlink()
    device = upgraded.enrol("enrol.unheard")
    device.sync()
    assert device.status().problems == []
