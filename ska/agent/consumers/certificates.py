"""The certificates of local consumers. Each home has its own CA, and a list of those allowed."""

import hashlib
import operator
import os
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from cryptography import x509

from ska.agent.folder import AUTHORITY, Folder, consumer_file, read_consumer_file, save
from ska.common import files
from ska.common.documents import Json
from ska.common.pki import CertificateAuthority
from ska.errors import InputError, StorageError
from ska.protocol import names
from ska.protocol.crypto.secret import Secret

_CREDENTIAL = "server.pem"


class Consumer(NamedTuple):
    name: str
    fingerprint: str
    created_at: int | None
    problem: str | None = None


class Consumers:
    def __init__(self, folder: Folder, device_name: str) -> None:
        self._folder = folder
        self._device_name = device_name
        folder.migrate()

    def add(self, name: str, directory: str) -> Consumer:
        """Write `ca.pem`, `cert.pem` and `key.pem`, all or none."""
        name = names.normalise(name, "consumer")
        with self._folder.locked() as locked:
            if self._files_of(name):
                raise InputError(
                    f"there is already a consumer {name}; choose another name, "
                    f"or first run `ska consumer {name} --revoke`"
                )
            authority = self._authority(locked)
            key, certificate = authority.issue(name)
            der = ssl.PEM_cert_to_DER_cert(certificate.decode())
            consumer = Consumer(name, hashlib.sha256(der).hexdigest(), int(time.time()))
            bundle = {"ca.pem": authority.certificate, "cert.pem": certificate}
            files.make_directory(directory)
            written = []
            try:
                for file, data in (bundle | {"key.pem": key.reveal()}).items():
                    files.create(path := os.path.join(directory, file), data)
                    written.append(path)
                record = {"name": name, "created_at": consumer.created_at}
                save(locked, {consumer_file(consumer.fingerprint, name): record})
            except StorageError:
                for path in written:
                    with suppress(OSError):
                        os.unlink(path)
                raise
        return consumer

    def revoke(self, name: str) -> str:
        """Return the name in its one spelling."""
        name = names.normalise(name, "consumer")
        with self._folder.locked() as locked:
            if found := self._files_of(name):
                locked.remove(*found)
                return name
        raise InputError(f"there is no consumer {name}; `ska consumer` lists them")

    def listing(self) -> list[Consumer]:
        found = []
        for file in self._folder.consumer_files():
            fingerprint, name = read_consumer_file(file)
            try:
                made = self._folder.load(file, lambda data: operator.index(data["created_at"]))
                found.append(Consumer(name, fingerprint, made))
            except StorageError as error:
                found.append(Consumer(name, fingerprint, None, str(error)))
        return sorted(found, key=lambda consumer: consumer.name)

    def allows(self, der: bytes) -> bool:
        """Ask the disk each time, so that a revocation also ends connections that are open."""
        return os.access(f"{self._folder.path}/{_file_for(der)}", os.F_OK, effective_ids=True)

    def server_context(self, hosts: Sequence[str]) -> ssl.SSLContext:
        # Here, as `ska consumer` has no use for an HTTP server and its start-up time.
        from ska.common import listener

        with self._folder.locked() as locked:
            authority = self._authority(locked)
            locked.replace({_CREDENTIAL: authority.credential(self._device_name, hosts).reveal()})
            credential = os.path.join(self._folder.path, _CREDENTIAL)
            context = listener.server_context(authority.certificate.decode(), credential)
        # ETSI 014 and SKIP both allow TLS 1.2, and routers need it.
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
        # A ticket's key would outlive the connection, in this process's memory.
        context.options |= ssl.OP_NO_TICKET
        return context

    def _files_of(self, name: str) -> list[str]:
        held = self._folder.consumer_files()
        return [file for file in held if read_consumer_file(file)[1] == name]

    def _authority(self, locked: files.Locked) -> CertificateAuthority:
        def decode(data: Json) -> CertificateAuthority:
            return CertificateAuthority.load(
                Secret(data["key"].encode()), data["certificate"].encode()
            )

        authority = self._folder.load(AUTHORITY, decode)
        if authority is None:
            # A common name holds 64 characters.
            authority = CertificateAuthority.create(f"SKA agent CA of {self._device_name}"[:64])
            key, certificate = authority.key.reveal().decode(), authority.certificate.decode()
            save(locked, {AUTHORITY: {"key": key, "certificate": certificate}})
        return authority


@lru_cache(1024)
def _file_for(der: bytes) -> str:
    """The handshake has shown that this home's CA made the certificate, and so chose its name."""
    name = x509.load_der_x509_certificate(der).subject.rfc4514_string().removeprefix("CN=")
    return consumer_file(hashlib.sha256(der).hexdigest(), name)
