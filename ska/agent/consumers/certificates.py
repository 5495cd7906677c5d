"""The certificates of local consumers. Each home has its own CA, and a list of those allowed."""

import hashlib
import operator
import os
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ska.agent.folder import Folder, Json, encode
from ska.common import files
from ska.common.pki import Authority
from ska.errors import InputError, StorageError
from ska.protocol import names
from ska.protocol.crypto.secret import Secret

_AUTHORITY = "authority.json"
_CREDENTIAL = "server.pem"
_SUFFIX = ".consumer"


class Consumer(NamedTuple):
    name: str
    fingerprint: str
    created_at: int


class Consumers:
    def __init__(self, folder: Folder, device_name: str) -> None:
        self._folder = folder
        self._device_name = device_name

    def add(self, name: str, directory: str) -> Consumer:
        """Write `ca.pem`, `cert.pem` and `key.pem`, all or none."""
        name = names.normalise(name, "consumer")
        with self._folder.locked() as locked:
            if any(each.name == name for each in self.listing()):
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
                locked.replace({consumer.fingerprint + _SUFFIX: encode(consumer._asdict())})
            except StorageError:
                for path in written:
                    with suppress(OSError):
                        os.unlink(path)
                raise
        return consumer

    def revoke(self, name: str) -> Consumer:
        name = names.normalise(name, "consumer")
        with self._folder.locked() as locked:
            for consumer in self.listing():
                if consumer.name == name:
                    locked.remove(consumer.fingerprint + _SUFFIX)
                    return consumer
        raise InputError(f"there is no consumer {name}; `ska consumer` lists them")

    def listing(self) -> list[Consumer]:
        def decode(data: Json) -> Consumer:
            # `revoke` makes a file name of the fingerprint.
            fingerprint = bytes.fromhex(data["fingerprint"]).hex()
            return Consumer(str(data["name"]), fingerprint, operator.index(data["created_at"]))

        held = os.listdir(self._folder.path) if os.path.isdir(self._folder.path) else []
        found = (self._folder.load(file, decode) for file in held if file.endswith(_SUFFIX))
        return sorted(consumer for consumer in found if consumer)

    def allows(self, der: bytes) -> bool:
        """Ask the disk each time, so that a revocation also ends connections that are open."""
        file = hashlib.sha256(der).hexdigest() + _SUFFIX
        return os.access(f"{self._folder.path}/{file}", os.F_OK, effective_ids=True)

    def server_context(self, hosts: Sequence[str]) -> ssl.SSLContext:
        # ETSI 014 and SKIP both allow TLS 1.2, and routers need it.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
        context.verify_mode = ssl.CERT_REQUIRED
        # A ticket's key would outlive the connection, in this process's memory.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        with self._folder.locked() as locked:
            authority = self._authority(locked)
            locked.replace({_CREDENTIAL: authority.credential(self._device_name, hosts).reveal()})
            context.load_cert_chain(os.path.join(self._folder.path, _CREDENTIAL))
        context.load_verify_locations(cadata=authority.certificate.decode())
        return context

    def _authority(self, locked: files.Locked) -> Authority:
        def decode(data: Json) -> Authority:
            return Authority.load(Secret(data["key"].encode()), data["certificate"].encode())

        authority = self._folder.load(_AUTHORITY, decode)
        if authority is None:
            # A common name holds 64 characters.
            authority = Authority.create(f"SKA agent CA of {self._device_name}"[:64])
            key, certificate = authority.key.reveal().decode(), authority.certificate.decode()
            locked.replace({_AUTHORITY: encode({"key": key, "certificate": certificate})})
        return authority
