import ctypes.util
import json
import os
import sys
from contextlib import closing

import httpx
import pytest

from ska import liboqs
from ska.errors import ConfigError, Malformed
from ska.protocol import envelope, exchange, shares
from ska.protocol.crypto import kem
from ska.protocol.crypto import oqs as adapter
from ska.protocol.crypto.secret import Secret
from ska.protocol.scheme import SCHEMES
from ska.protocol.shares import WrapKey
from ska.server.throwaway import probe_context
from ska.server.vault import kms_config
from ska.server.vault.cosmian import CosmianVault
from tests.harness import agree
from tests.harness.commands import ska

FAMILIES = ("ML-KEM", "Kyber", "FrodoKEM", "Classic-McEliece", "BIKE", "HQC", "sntrup761")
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
    if ctypes.util.find_library("oqs"):
        pytest.skip("liboqs is installed system-wide, so it cannot be hidden")
    if library:
        (tmp_path / "lib").mkdir()
        (tmp_path / "lib/liboqs.so").write_bytes(library)
    git = tmp_path / "git"
    git.write_text(f"#!/bin/sh\n: > {tmp_path}/cloned\nexit 1\n")
    git.chmod(0o755)
    env = os.environ | {"OQS_INSTALL_PATH": str(tmp_path), "SKA_DIR": str(tmp_path / "server")}
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    assert ska("init", "--url", "https://localhost:8443", env=env).returncode == 0

    refused = ska("invite", "a", "--scheme", "diverse", "-o", tmp_path / "invite", env=env)
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (1, "", 1)
    assert "Install liboqs 0.16" in refused.stderr
    listed = json.loads(ska("schemes", "--json", env=env).stdout)
    assert [row["scheme"] for row in listed["schemes"] if not row["available"]] == ["diverse"]
    assert not (tmp_path / "cloned").exists()


def test_without_the_package_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "oqs", None)
    with pytest.raises(ConfigError, match=r"\.\[oqs\]"):
        liboqs.load.__wrapped__()
