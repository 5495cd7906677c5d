"""The second reading with `ska serve` and the product's devices."""

import ast
import base64
import copy
import os
import sys
from pathlib import Path
from uuid import UUID

import pytest

from ska.server.rotation import rotate

from . import grammar, protocol, trust
from .device import Device
from .notation import Failure, digest, join, sign


@pytest.fixture
def site(deploy):
    return deploy(nodes=1, allow_classic=True).start()


def enrol(site, name, **options):
    return Device(site.invite(name, **options).read_bytes())


def agree(ours, theirs):
    key_id, key = ours.issue(theirs.name)
    assert theirs.collect(ours.terms.name, str(key_id)).reveal() == key
    issued = theirs.session(ours.terms.name)
    assert ours.collect(theirs.name, UUID(issued.id)) == issued.reveal()


def agree_with_server(site, ours):
    key_id, key = ours.issue("server")
    assert site.server.collect(ours.terms.name, str(key_id)).reveal() == key


def test_it_imports_only_itself_and_general_libraries():
    imported = set()
    for file in Path(__file__).parent.glob("*.py"):
        if file.name not in ("test_device.py", "test_product.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import):
                    imported |= {each.name for each in node.names}
                elif isinstance(node, ast.ImportFrom) and node.level != 1:
                    imported.add("." * node.level + (node.module or ""))
    packages = {module.split(".")[0] for module in imported} - sys.stdlib_module_names
    assert packages == {"argon2", "cryptography", "httpx", "nacl", "pytest"}


@pytest.mark.parametrize("scheme", ["hybrid", "quantum", "classic"])
def test_it_agrees_keys_with_a_device_and_the_server_before_and_after_rekeys(site, scheme):
    alice, bob = enrol(site, "alice", scheme=scheme), site.enrol("bob", scheme=scheme)
    alice.sync("server", "bob")
    agree(alice, bob)
    agree_with_server(site, alice)
    alice.renew()
    agree_with_server(site, alice)

    rotate(site.server)
    alice.rekey()
    bob.rekey()
    alice.sync()
    assert alice.peers["bob"].outgoing is None, "bob's floor has risen"
    assert 0 not in alice.prekeys
    agree(alice, bob)
    agree_with_server(site, alice)


def test_it_enrols_with_a_token_watches_and_follows_a_new_charter(site):
    bob = site.enrol("bob")
    site.server.token("gw", token := site.file(), uses=1)
    ours = Device(token.read_bytes(), "gw1")
    ours.sync()
    bob.session("gw1")
    assert ours.send(b"") == "changed"
    site.server.authority.replace()
    ours.sync()
    assert ours.charter.number > 1
    assert len(ours.peers["bob"].incoming) == 1
    agree(ours, bob)


def test_it_refuses_a_peer_whose_card_is_for_other_keys(site):
    alice, _, _ = enrol(site, "alice"), site.enrol("bob"), site.enrol("mallory")
    with site.directory.store.writing() as records:
        bob, mallory = (
            records.devices.identity(records.devices.named(name)) for name in ("bob", "mallory")
        )
        records.devices.identities.replace(bob, bob._replace(identity=mallory.identity))
    with pytest.raises(Failure, match="malformed"):
        alice.issue("bob")
    assert alice.peers["bob"].pin is None


def test_it_rejoins_once_it_is_stale(site):
    alice, bob = enrol(site, "alice"), site.enrol("bob")
    agree(alice, bob)
    copy.deepcopy(alice).renew()
    with pytest.raises(Failure, match="cloned"):
        alice.sync()
    code, finish = alice.apply_to_rejoin()
    with pytest.raises(Failure, match="waiting"):
        finish()
    site.server.confirm([f"alice/{code}"])
    finish()
    alice.sync()
    bob.sync()
    agree(alice, bob)
    agree_with_server(site, alice)


def test_it_follows_a_replacement_and_heeds_a_revocation(site):
    alice = enrol(site, "alice")
    agree(alice, site.enrol("bob"))
    replacement = site.use(site.invite("bob", replace=True))
    alice.sync()
    agree(alice, replacement)
    site.server.revoke("bob")
    alice.sync()
    with pytest.raises(Failure, match="peer revoked"):
        alice.issue("bob")


def test_as_an_admin_it_invites_lists_and_revokes(site):
    file = site.invite("admin", role="admin").read_bytes()
    ours, (*_, seed, own_warrant) = Device(file), protocol.read_invite(file).vouching
    results = {name: result for name, _, result in grammar.table("admin", "Request")}

    def ask(request, *arguments, result=None):
        failure, data = ours.call("admin", request, arguments)
        assert not failure
        return grammar.decode(grammar.parse(result or results[request], "admin"), data)

    order = ["", [], [], [], False, 0, 0, 0]
    prepared = ask("prepare", order, [["bob", b""]], ours.charter.number)
    assert prepared["caller's signed warrant"] == own_warrant
    [draft], voucher = prepared["draft"], os.urandom(32)
    body = join(ours.terms.deployment, "voucher", "bob", trust.signer(voucher), [])
    warrant = sign(trust.SIGNATURES, trust.signing_keys(seed), "ska/v2 warrant", body)
    vouching = [ours.charter, [own_warrant, warrant], voucher, b"", b""]
    payload = b"\2" + join(
        *(draft["terms"], prepared["wrap public keys"], ours.route.urls, ours.route.ca),
        *(draft["client key and certificate (PEM)"], draft["expiry"], draft["secret"]),
        [draft["pass"], [vouching], [], False, ours.route.proxy_ca],
    )
    text = base64.b64encode(payload + digest("ska/v1 invite checksum", payload)).rstrip(b"=")
    (invite := site.file()).write_bytes(b"-----BEGIN SKA INVITE-----\n" + text)
    changed = "[[text names…]]"
    assert ask("record", [[draft["sealed"], [warrant]]], result=changed) == {"names": ["bob"]}
    agree(ours, site.use(invite))

    assert ask("revoke", "bob", False, result=changed) == {"names": ["bob"]}
    [bob] = ask("list devices", "", 10, "b", "", "")["device info"]
    assert (bob["name"], bob["status"], bob["groups"]) == ("bob", "revoked", ["default"])
    assert ours.call("admin", "revoke", ["admin", False])[0][0] == "input"
