"""The real baselines, briefly. No test judges a time."""

import json
import shutil
from contextlib import ExitStack

import pytest

from bench.agreement.target import local
from bench.baselines import cosmian, etsi, kerberos, openssl, parts, programs
from bench.baselines.programs import MissingError, ProgramError
from bench.baselines.scale import Deployment
from bench.cli import main
from ska.device import Device, invites
from ska.server.throwaway import throwaway
from tests.harness.services import CACHE

RELEASED = CACHE / "release-0.1.0/bin/ska"


@pytest.fixture
def peers(tmp_path, capsys):
    """Run one round of `bench peers`. Returns its cells by work, and what it printed."""

    def run(arguments):
        output = tmp_path / "peers.json"
        assert main(["peers", "--runs", "1", "--force", "-o", str(output), *arguments.split()]) == 0
        cells = json.loads(output.read_text())["results"]
        assert not any(cell["failures"] for cell in cells)
        return {cell["work"]: cell for cell in cells}, capsys.readouterr().out

    return run


@pytest.fixture
def prototype(tmp_path):
    with ExitStack() as stack:
        try:
            prototype = cosmian.Prototype(stack.enter_context(cosmian.cosmian(tmp_path)))
        except MissingError as error:
            pytest.skip(str(error))
        yield prototype


@pytest.fixture
def kdc_installed():
    try:
        programs.require(kerberos.PROGRAMS, kerberos.REMEDY)
    except MissingError as error:
        pytest.skip(str(error))


@pytest.fixture
def openssl_installed():
    try:
        openssl.find()
    except MissingError as error:
        pytest.skip(str(error))


@pytest.fixture
def time_installed():
    if not shutil.which("time"):
        pytest.skip("GNU time is not installed; on Debian, install time")


def ratios(cells):
    return {
        (work, target["baseline"]): target["ratio"]
        for work, cell in cells.items()
        for target in cell.get("targets", [])
    }


def test_the_prototype_is_fifteen_ckms_processes_and_one_argon2(prototype, monkeypatch, tmp_path):
    commands, sizes = [], []

    def recording(command, **options):
        commands.append(" ".join(map(str, command)))
        output = programs.run(command, **options)
        if " encrypt " in commands[-1]:
            sizes.append((options["cwd"] / command[-1]).stat().st_size)
        return output

    monkeypatch.setattr(cosmian, "run", recording)
    prototype.agree()
    assert sum("ckms -c" in command for command in commands) == 15
    assert "-id -t 3 -m 16 -p 4" in commands[12]
    assert len(commands) == 16
    # Only a hybridised Covercrypt ciphertext is as long as one of ML-KEM-512.
    assert [size > 768 for size in sizes] == [False, False, True, True]

    routes = prototype.create_keys()
    commands.clear()
    prototype.agree(routes)
    assert sum("ckms -c" in command for command in commands) == 11
    assert not any(" ec keys " in command or " cc keys " in command for command in commands)


def test_every_kerberos_ticket_comes_from_the_kdc(kdc_installed, tmp_path):
    log = tmp_path / "log"
    with kerberos.realm(tmp_path, str(log)) as realm:
        realm.fetch_tickets(20)
    assert sum("TGS_REQ" in line and "ISSUE" in line for line in log.read_text().splitlines()) == 20
    with pytest.raises(ProgramError, match="kvno exited"):
        realm.fetch_tickets(1)


def test_s_server_is_refused_as_a_baseline_if_it_rejects_the_client(
    openssl_installed, monkeypatch, tmp_path
):
    monkeypatch.setattr(programs, "START_SECONDS", 1)
    monkeypatch.setattr(openssl, "_CLIENT", ("-CAfile", "trusted.pem"))
    with pytest.raises(ProgramError), openssl.handshakes(parts.HANDSHAKE, tmp_path):
        pass


def test_enrolment_and_users_beside_the_prototype(
    prototype, time_installed, openssl_installed, peers
):
    cells, _ = peers("--part enrol,users --users 2")
    found = ratios(cells)
    assert len(found) == 12
    assert all(ratio > 0 for ratio in found.values())
    # TCP's handshake and the request. A busy machine only adds to it.
    assert min(cells["plain-far"]["samples_ms"]) > 2 * parts.FAR.rtt_ms
    assert len(cells["prototypes"]["samples_ms"]) == len(cells["processes"]["samples_ms"]) == 2


def test_keys_beside_tls_kerberos_and_the_floors(
    kdc_installed, openssl_installed, peers, monkeypatch, tmp_path
):
    monkeypatch.setattr(parts, "TICKETS", 50)
    monkeypatch.setattr(parts, "SYNCS", 5)
    cells, printed = peers("--part keys")
    found = ratios(cells)
    assert set(found) == {
        ("key", "s_server"),
        ("key", "handshake"),
        ("key", "writes"),
        ("key", "kdc"),
        ("batch", "kdc"),
        ("link", "handshake"),
        ("sync", "kdc"),
        ("session", "python"),
    }
    assert all(ratio > 0 for ratio in found.values())
    # Two ML-DSA-65 keys and four signatures.
    assert min(cells["handshake"]["series"]["handshake_bytes"]) > 2 * 1952 + 4 * 3309
    assert "sees every key and writes nothing" in " ".join(printed.split())
    assert main(["report", str(tmp_path / "peers.json"), "--svg", str(tmp_path)]) == 0
    assert (tmp_path / "peers.svg").exists()


def test_the_plain_server_is_reached_with_no_tls():
    plain = local(parts.SCHEME, "default", None, plain=True)
    with plain as server, server.users(parts.SCHEME, 1) as (user,):
        assert [url.partition(":")[0] for url in invites.read(user.invite).urls] == ["http"]
        Device.enroll(*user).close()
        server.verify(user)


def test_etsi_beside_the_first_release(peers, monkeypatch):
    if not RELEASED.exists():
        pytest.skip("release 0.1.0 is not installed; run .ci/setup.d/agent.sh")
    monkeypatch.setattr(etsi, "SECONDS", 0.05)
    cells, _ = peers(f"--part etsi --release {RELEASED}")
    found = ratios(cells)
    assert set(found) == {("etsi-1", "release-1"), ("etsi-16", "release-16")}
    assert all(ratio > 0 for ratio in found.values())
    assert cells["release-1"]["version"] == "ska 0.1.0"


def test_missing_baselines_are_named_and_the_rest_runs(peers, monkeypatch, tmp_path):
    monkeypatch.setattr(parts, "ENTROPY_BYTES", 4096)
    monkeypatch.setattr(cosmian, "VERSION", "absent")
    monkeypatch.setenv("PATH", str(tmp_path))
    cells, printed = peers("--part users,entropy --users 2")
    assert set(cells) == {"threads", "processes", "entropy"}
    assert set(ratios(cells).values()) == {None}
    assert printed.count("not measured") == 3
    assert "Missing: ea_non_iid is not on the PATH" in printed
    assert "run `kms-config/build.sh`" in printed


def test_scale_compares_each_operation_with_a_small_deployment(peers):
    cells, _ = peers("--part scale --devices 200 --peers 12")
    assert set(ratios(cells)) == {
        (f"{w}-large", f"{w}-small")
        for w in ("enrolment", "link", "key", "page", "invite", "regroup")
    }
    assert (cells["key-large"]["devices"], cells["key-large"]["peers"]) == (200, 12)


def test_a_deployment_has_the_devices_and_peers_that_it_claims():
    with throwaway() as (server, scratch), Deployment(server, scratch, 1500, 3).hub as hub:
        assert [device.status for device in server.devices()] == ["active"] * 1500
        assert len([peer for peer in hub.peers() if peer.name != "server"]) == 3
