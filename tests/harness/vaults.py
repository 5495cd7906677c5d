"""Throwaway vaults. Each has `config`, the file for `--kms`, and is out of reach inside `away`."""

import base64
import json
import os
import shutil
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from ska.common.pki import CertificateAuthority
from tests.harness.services import CACHE, ROOT, Service, wait_for

VAULT = CACHE / "vault-2/bin/vault"
SOFTHSM = Path("/usr/lib/softhsm/libsofthsm2.so")


def write_kms(file, **settings):
    lines = (f"{key} = {json.dumps(value, default=str)}\n" for key, value in settings.items())
    file.write_text("".join(lines))
    return file


@contextmanager
def moved_away(path):
    aside = path.rename(path.with_name(f"{path.name}.away"))
    try:
        yield
    finally:
        aside.rename(path)


class KeyFile:
    def __init__(self, folder):
        self.key = folder / "vault.key"
        self.key.write_bytes(base64.b64encode(os.urandom(32)) + b"\n")
        self.config = write_kms(folder / "kms.toml", kind="key-file", key_file="vault.key")

    def away(self):
        return moved_away(self.key)


class Transit(Service):
    """Vault behind TLS, with its data on disk. SKA's token has only the shipped policy."""

    def __init__(self, folder):
        if not VAULT.exists():
            pytest.skip("Vault is not installed: run .ci/setup.d/vaults.sh")
        super().__init__(folder)
        self.url = f"https://127.0.0.1:{self.port}"
        authority, pem = CertificateAuthority.create("Vault"), str(folder / "server.pem")
        (folder / "ca.pem").write_bytes(authority.certificate)
        Path(pem).write_bytes(authority.credential("vault", ["127.0.0.1"]).reveal())
        tcp = {"address": f"127.0.0.1:{self.port}", "tls_cert_file": pem, "tls_key_file": pem}
        server = {
            "storage": {"file": {"path": str(folder / "data")}},
            "listener": {"tcp": tcp},
            "disable_mlock": True,
        }
        (folder / "server.json").write_text(json.dumps(server))
        self.token_file = folder / "token"
        self.settings = {"kind": "transit", "url": self.url, "ca": folder / "ca.pem"}
        self.config = write_kms(folder / "kms.toml", **self.settings, token_file="token")
        self._tls = ssl.create_default_context(cafile=folder / "ca.pem")
        self._secrets = None

    def spawn(self, **streams):
        command = [VAULT, "server", "-config", self.directory / "server.json"]
        return subprocess.Popen(command, **streams)

    def ready(self):
        try:
            self.ask("GET", "sys/seal-status")
        except httpx.TransportError:
            return False
        if self._secrets:
            self._unseal()
            return True
        self._secrets = self.ask("PUT", "sys/init", secret_shares=1, secret_threshold=1)
        self._unseal()
        self.ask("POST", "sys/mounts/transit", type="transit")
        policy = (ROOT / "kms-config/transit-policy.hcl").read_text()
        self.ask("PUT", "sys/policies/acl/ska", policy=policy)
        self.token_file.write_text(self.new_token())
        return True

    def ask(self, method, path, **body):
        """As Vault's own operator."""
        headers = {"X-Vault-Token": self._secrets["root_token"]} if self._secrets else {}
        with httpx.Client(verify=self._tls, trust_env=False, timeout=60, headers=headers) as client:
            answer = client.request(method, f"{self.url}/v1/{path}", json=body)
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    def new_token(self):
        return self.ask("POST", "auth/token/create", policies=["ska"])["auth"]["client_token"]

    def names(self):
        # Vault answers 404 for an empty list.
        self.ask("POST", "transit/keys/other")
        return set(self.ask("LIST", "transit/keys")["data"]["keys"])

    @contextmanager
    def away(self):
        self.ask("PUT", "sys/seal")
        try:
            yield
        finally:
            self._unseal()

    def _unseal(self):
        self.ask("PUT", "sys/unseal", key=self._secrets["keys"][0])
        wait_for(lambda: not self.ask("GET", "sys/seal-status")["sealed"], "Vault to unseal")


class SoftHsm:
    """It sets SOFTHSM2_CONF through `patch`, so there is one at a time."""

    pin = "throwaway pin"

    def __init__(self, folder, patch):
        pytest.importorskip("pkcs11", reason='python-pkcs11 is missing: pip install ".[pkcs11]"')
        if not shutil.which("softhsm2-util"):
            pytest.skip("SoftHSM is not installed (Debian: softhsm2)")
        self._tokens = folder / "tokens"
        self._tokens.mkdir()
        (folder / "softhsm2.conf").write_text(f"directories.tokendir = {self._tokens}\n")
        patch.setenv("SOFTHSM2_CONF", str(folder / "softhsm2.conf"))
        pins = "--pin", self.pin, "--so-pin", "throwaway"
        command = ["softhsm2-util", "--init-token", "--free", "--label", "ska", *pins]
        subprocess.run(command, check=True, capture_output=True)
        self.pin_file = folder / "pin"
        self.pin_file.write_text(f"{self.pin}\n")
        self.settings = {"kind": "pkcs11", "module": SOFTHSM, "token": "ska"}
        self.config = write_kms(folder / "kms.toml", **self.settings, pin_file="pin")

    def away(self):
        return moved_away(self._tokens)
