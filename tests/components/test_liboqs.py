import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from ska import liboqs
from ska.errors import ConfigError, Malformed
from ska.protocol import envelope, exchange, shares
from ska.protocol.crypto import kem
from ska.protocol.crypto import oqs as adapter
from ska.protocol.crypto.secret import Secret
from ska.protocol.scheme import SCHEMES, Scheme
from ska.protocol.shares import WrapKey
from ska.server.throwaway import probe_context
from ska.server.vault import kms_config
from ska.server.vault.cosmian import CosmianVault
from tests.harness import agree
from tests.harness.commands import refused, ska, ska_json

FAMILIES = ("ML-KEM", "Kyber", "FrodoKEM", "Classic-McEliece", "HQC", "sntrup761")
TERMS = bytes(32)


def family(prefix):
    names = [name for name in adapter.names() if name.startswith(prefix)]
    if not names:
        pytest.skip(f"the installed liboqs was built without {prefix}")
    return names


@pytest.mark.parametrize("prefix", FAMILIES)
def test_every_kem_wraps_a_share(oqs, prefix):
    for name in family(prefix):
        private, public = kem.find(name).generate(os.urandom)
        share = Secret(os.urandom(32))
        box = shares.wrap(WrapKey(name, public), share, TERMS, 3)
        opened = shares.opener(name, private)(shares.vault_input(name, box))
        assert shares.unwrap(name, box, opened, TERMS, 3) == share, name


@pytest.mark.parametrize("name", ["ML-KEM-768", "ML-KEM-1024"])
@pytest.mark.parametrize("holder", ["cryptography", "cosmian"])
def test_a_share_wrapped_by_liboqs_opens_elsewhere(request, monkeypatch, oqs, name, holder):
    if holder == "cosmian":
        vault = CosmianVault(kms_config.load(request.getfixturevalue("kms").config))
        handle, public = vault.create_wrap_key(name)
    else:
        private, public = kem.BUILT_IN[name].generate(os.urandom)
    share = Secret(os.urandom(32))
    with monkeypatch.context() as patch:
        patch.setattr(kem, "find", adapter.find)
        box = shares.wrap(WrapKey(name, public), share, TERMS, 0)
    if holder == "cosmian":
        with closing(vault):
            [opened], _ = vault.unwrap([(handle, name, shares.vault_input(name, box))])
    else:
        opened = kem.BUILT_IN[name].load(private)(shares.vault_input(name, box))
    assert shares.unwrap(name, box, opened, TERMS, 0) == share


def test_inputs_of_the_wrong_length_are_refused_not_padded(oqs):
    found = kem.find("ML-KEM-512")
    private, public = found.generate(os.urandom)
    secret, ciphertext = found.encapsulate(public)
    for bad in (b"", public[:-1], public + b"\0"):
        with pytest.raises(Malformed):
            found.encapsulate(bad)
    for bad in (b"", ciphertext[:-1], ciphertext + b"\0"):
        with pytest.raises(Malformed):
            found.load(private)(bad)
    with pytest.raises(ConfigError, match="version of liboqs"):
        found.load(Secret(private.reveal()[:-1]))
    assert found.load(private)(ciphertext) == secret


def test_a_misspelt_kem_gets_a_suggestion(oqs):
    with pytest.raises(ConfigError, match="did you mean FrodoKEM-976-AES"):
        kem.find("FrodoKEM976-AES")


def test_diverse_works_and_raises_the_request_limit(oqs, serve):
    site = serve()
    limit = 2 * exchange.request_limit(SCHEMES["diverse"])

    def status(size):
        with httpx.Client(verify=probe_context(site.path), trust_env=False) as client:
            return client.post(site.urls[0] + envelope.PATH, content=bytes(size)).status_code

    assert status(limit) == 413
    alice, bob = (site.enrol(scheme="diverse") for _ in range(2))
    assert (status(limit), status(limit + 1)) == (403, 413)
    alice.rekey()
    site.agree_with_server(alice)
    agree(alice, bob)
    agree(bob, alice)
    assert "liboqs" not in site.nodes[0].log.read_text()


def test_a_scheme_of_every_family_works_through_a_server(oqs, serve):
    names = json.dumps([family(prefix)[0] for prefix in FAMILIES])
    own = f'[schemes]\nall = {{shares = {names}, kems = {names}, signatures = ["ML-DSA-65"]}}\n'
    site = serve(tables=own)
    alice, bob = (site.enrol(scheme="all") for _ in range(2))
    alice.rekey()
    site.agree_with_server(alice)
    agree(alice, bob)


def test_schemes_lists_sizes_and_nothing_that_liboqs_prints(oqs, tmp_path):
    result = ska("schemes", "--json", env={"SKA_DIR": str(tmp_path)})
    assert result.stderr == ""
    listed = json.loads(result.stdout)
    assert all(scheme["available"] for scheme in listed["schemes"])
    sizes = {
        row["kem"]: (row["public_key_bytes"], row["ciphertext_bytes"]) for row in listed["kems"]
    }
    assert sizes["ML-KEM-512"] == (800, 768)
    assert sizes["Classic-McEliece-460896f"] == (524_160, 156)


@pytest.mark.parametrize("library", [None, b"not a library"])
def test_without_the_library_nothing_is_cloned_and_the_message_says_how(tmp_path, library):
    if library:
        (tmp_path / "lib").mkdir()
        (tmp_path / "lib/liboqs.so").write_bytes(library)
    git = tmp_path / "git"
    git.write_text(f"#!/bin/sh\n: > {tmp_path}/cloned\nexit 1\n")
    git.chmod(0o755)
    env = os.environ | {"OQS_INSTALL_PATH": str(tmp_path), "SKA_DIR": str(tmp_path / "server")}
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    assert ska("init", "--url", "https://localhost:8443", env=env).returncode == 0

    failed = ska("invite", "a", "--scheme", "diverse", "-o", tmp_path / "invite", env=env)
    assert (failed.returncode, failed.stdout, failed.stderr.count("\n")) == (1, "", 1)
    assert "Install liboqs 0.16" in failed.stderr
    listed = json.loads(ska("schemes", "--json", env=env).stdout)
    assert [row["scheme"] for row in listed["schemes"] if not row["available"]] == ["diverse"]
    assert not (tmp_path / "cloned").exists()


# The installed library, with another version and 48 bytes of salt in FrodoKEM-976's ciphertexts.
OTHER = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <oqs/oqs.h>

const char *OQS_version(void) { return "9.9.9"; }

OQS_KEM *OQS_KEM_new(const char *name) {
    OQS_KEM *(*real)(const char *) = dlsym(RTLD_NEXT, "OQS_KEM_new");
    OQS_KEM *kem = real(name);
    if (kem && strstr(name, "FrodoKEM-976")) kem->length_ciphertext += 48;
    return kem;
}
"""


@pytest.fixture
def other(oqs, tmp_path):
    """The environment of a machine with that library."""
    real, prefix = Path(oqs.native()._name).parent, tmp_path / "other [1]"
    (prefix / "lib").mkdir(parents=True)
    options = [
        f"-I{real.parent}/include",
        f"-L{real}",
        f"-Wl,-rpath,{real},--no-as-needed",
        "-loqs",
    ]
    output = ["-o", prefix / "lib/liboqs.so.99", "-Wl,-soname,liboqs.so.99"]
    command = ["cc", "-shared", "-fPIC", "-xc", "-", *options, *output]
    subprocess.run(command, input=OTHER, text=True, check=True)
    return {"OQS_INSTALL_PATH": str(prefix)}


def test_the_named_library_wins_over_the_systems(oqs, other, tmp_path):
    system = dict.fromkeys(
        ("LD_LIBRARY_PATH", "LIBRARY_PATH"), str(Path(oqs.native()._name).parent)
    )

    def loaded(prefix):
        env = system | {"OQS_INSTALL_PATH": prefix, "HOME": str(tmp_path)}
        listed = ska_json("schemes", env=env, cwd=tmp_path)
        return listed["liboqs"] or listed["liboqs_missing"]

    assert loaded("") == oqs.oqs_version()
    assert loaded(other["OQS_INSTALL_PATH"]) == loaded("~/other [1]/") == "9.9.9"
    assert "not found under /nowhere, which OQS_INSTALL_PATH names" in loaded("/nowhere")


def test_versions_that_disagree_are_named_and_cost_no_invite(serve, other):
    own = (
        'shares = ["ML-KEM-768", "X25519"], kems = ["FrodoKEM-976-AES"], signatures = ["ML-DSA-65"]'
    )
    site = serve(tables=f"[schemes]\nown = {{{own}}}\n")

    def fails(*words):
        line = refused(*words, env=other)
        assert ("same version of liboqs" in line, "update SKA" in line) == (True, False), line
        assert "FrodoKEM" in line

    # The server meets the misfit in a share, and the device in the grant.
    for name, scheme in (("alice", "diverse"), ("bob", "own")):
        enrol = "enroll", site.invite(name, scheme=scheme), "--home", site.scratch / name
        fails(*enrol)
        ska_json(*enrol)
    assert f"this is liboqs {liboqs.load().oqs_version()}" in site.nodes[0].log.read_text()
    alice, bob = (site.open(site.scratch / name) for name in ("alice", "bob"))
    fails("session", "--home", bob.home, "--peer", "alice", "--id", alice.session("bob").id)
    fails("session", "--home", bob.home, "--peer", "alice")
    for device in (alice, bob):
        fails("rekey", "--home", device.home)
        device.rekey()
    agree(alice, bob)
    agree(bob, alice)


@pytest.mark.parametrize("unfit", ["BIKE-L3", "eFrodoKEM-976-AES"])
def test_an_unfit_kem_is_refused_in_either_column(unfit):
    hybrid = SCHEMES["hybrid"]
    for scheme in (hybrid._replace(shares=("X25519", unfit)), hybrid._replace(kems=(unfit,))):
        with pytest.raises(ConfigError, match=f"takes no new device, as {unfit}"):
            scheme.check_fit()


def test_a_scheme_with_bike_keeps_its_devices_and_takes_no_more(oqs, deploy, monkeypatch):
    own = 'shares = ["BIKE-L1", "X25519"], kems = ["BIKE-L1"], signatures = ["ML-DSA-65"]'
    site = deploy(tables=f"[schemes]\nold = {{{own}}}\n")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Scheme, "check_fit", lambda _: None)
        alice, invite = site.enrol("alice", scheme="old"), site.invite(scheme="old")
    alice.rekey()
    agree(alice, site.use(invite))
    for words in (
        ("invite", "carol", "--scheme", "old"),
        ("invite", "alice", "--replace"),
        ("token", "shop-", "--uses", "2", "--scheme", "old"),
    ):
        assert "BIKE-L1 is not proven" in refused(*words, "--dir", site.path, "-o", site.file())
    listed = ska_json("schemes", "--dir", site.path)
    assert [row["scheme"] for row in listed["schemes"] if not row["available"]] == ["old"]
    assert not any("BIKE" in row["kem"] for row in listed["kems"])
    site.invite("alice", scheme="hybrid", replace=True)


def test_without_the_package_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "oqs", None)
    with pytest.raises(ConfigError, match=r"\.\[oqs\]"):
        liboqs.load.__wrapped__()
