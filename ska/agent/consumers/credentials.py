"""Who the local consumers are: each has a certificate from this home's CA, or a TLS-PSK."""

import hashlib
import logging
import operator
import os
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from cryptography import x509

from ska.agent.folder import AUTHORITY, Folder, consumer_file, read_consumer_file, save
from ska.common import files, handshakes
from ska.common.documents import Json
from ska.common.logs import log
from ska.common.pki import CertificateAuthority
from ska.errors import AuthenticationFailed, ConfigError, InputError, StorageError
from ska.protocol import names
from ska.protocol.crypto.secret import KEY_BYTES, Secret

if TYPE_CHECKING:
    from ska.common.listener import Chooser

_CREDENTIAL = "server.pem"
_DH_GROUP = os.path.join(os.path.dirname(__file__), "ffdhe2048.pem")
# Plain PSK is left out: a key that leaked would open every recording.
_PSK_CIPHERS = (
    "DHE-PSK-AES256-GCM-SHA384:DHE-PSK-CHACHA20-POLY1305:ECDHE-PSK-CHACHA20-POLY1305:"
    "DHE-PSK-AES256-CBC-SHA384:ECDHE-PSK-AES256-CBC-SHA384:DHE-PSK-AES256-CBC-SHA"
)


class Consumer(NamedTuple):
    name: str
    fingerprint: str
    created_at: int | None
    credential: str | None = None
    """`certificate` or `psk`."""
    peers: tuple[str, ...] = ()
    """The only peers that it may name, unless this is empty."""
    problem: str | None = None


class Consumers:
    def __init__(self, folder: Folder, device_name: str) -> None:
        self._folder = folder
        self._device_name = device_name
        self._remembered = lru_cache(1024)(self._load)
        folder.migrate()

    def add(
        self, name: str, directory: str, *, psk: bool = False, peers: Sequence[str] = ()
    ) -> Consumer:
        """Write the consumer's files into `directory`, all or none."""
        peers = sorted(set(map(names.normalise, peers)))
        if self._device_name in peers:
            raise InputError(f"{self._device_name} is this device; name the other end as the peer")
        name = names.normalise(name, "consumer")
        with self._folder.locked() as locked:
            if self._files_of(name):
                raise InputError(
                    f"there is already a consumer {name}; choose another name, "
                    f"or first run `ska consumer {name} --revoke`"
                )
            record: Json = {"name": name, "created_at": int(time.time()), "peers": peers}
            authority = self._authority(locked)
            if psk:
                known_by = os.urandom(KEY_BYTES)
                record["psk"] = known_by.hex()
                bundle = {
                    "psk.identity": f"{name}\n".encode(),
                    "psk.hex": f"{known_by.hex()}\n".encode(),
                }
            else:
                key, certificate = authority.issue(name)
                known_by = ssl.PEM_cert_to_DER_cert(certificate.decode())
                bundle = {
                    "ca.pem": authority.certificate,
                    "cert.pem": certificate,
                    "key.pem": key.reveal(),
                }
            own_file = _file(known_by, name)
            files.make_directory(directory)
            written = []
            try:
                for file, data in bundle.items():
                    files.create(path := os.path.join(directory, file), data)
                    written.append(path)
                save(locked, {own_file: record})
            except StorageError:
                for path in written:
                    with suppress(OSError):
                        os.unlink(path)
                raise
        return _described(own_file, record)

    def revoke(self, name: str) -> str:
        """Return the name in its one spelling."""
        name = names.normalise(name, "consumer")
        with self._folder.locked() as locked:
            if found := self._files_of(name):
                locked.remove(*found)
                return name
        raise InputError(f"there is no consumer {name}; `ska consumer` lists them")

    def listing(self) -> list[Consumer]:
        found: list[Consumer] = []
        for file in self._folder.consumer_files():
            fingerprint, name = read_consumer_file(file)
            try:
                found += filter(None, [self._load(file)])
            except StorageError as error:
                found.append(Consumer(name, fingerprint, None, problem=str(error)))
        return sorted(found, key=lambda consumer: consumer.name)

    def with_certificate(self, der: bytes) -> Consumer | None:
        return self._current(_certificate_file(der))

    def with_psk(self, psk: handshakes.Psk) -> Consumer | None:
        return self._current(_file(psk.key, psk.identity))

    def chooser(self, hosts: Sequence[str]) -> Chooser:
        """One context cannot do both: given a certificate, OpenSSL passes over a TLS 1.3 PSK."""
        certified = self.server_context(hosts)
        try:
            trial = self._psk_context()
        except ConfigError as error:
            for consumer in self.listing():
                if consumer.credential == "psk":
                    log(str(error), logging.ERROR, consumer=consumer.name)
            return lambda _: certified

        def choose(opening: bytes) -> ssl.SSLContext | None:
            if not opening or (keyed := handshakes.wants_psk(trial, opening)) is None:
                return None
            # A new context has no TLS 1.2 session to resume, which would name no consumer.
            return self._psk_context() if keyed else certified

        return choose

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

    def _psk_context(self) -> handshakes.Context:
        context = handshakes.psk_server(self._find_psk)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers(_PSK_CIPHERS)
        context.load_dh_params(_DH_GROUP)
        return context

    def _current(self, file: str) -> Consumer | None:
        """Ask the disk each time, so that a revocation also ends connections that are open."""
        try:
            found = os.stat(f"{self._folder.path}/{file}")
        except OSError:
            return None
        return self._remembered(file, found.st_ctime_ns)

    def _load(self, file: str, _version: int = 0) -> Consumer | None:
        return self._folder.load(file, partial(_described, file))

    def _find_psk(self, identity: str) -> bytes:
        for file in self._files_of(identity):
            if key := self._folder.load(file, lambda data: bytes.fromhex(data.get("psk", ""))):
                return key
        raise AuthenticationFailed("no consumer has that PSK identity; `ska consumer` lists them")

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


def _described(file: str, data: Json) -> Consumer:
    fingerprint, name = read_consumer_file(file)
    credential, peers = "psk" if "psk" in data else "certificate", tuple(map(str, data["peers"]))
    return Consumer(name, fingerprint, operator.index(data["created_at"]), credential, peers)


def _file(credential: bytes, name: str) -> str:
    return consumer_file(hashlib.sha256(credential).hexdigest(), name)


@lru_cache(1024)
def _certificate_file(der: bytes) -> str:
    """The handshake has shown that this home's CA made the certificate, and so chose its name."""
    name = x509.load_der_x509_certificate(der).subject.rfc4514_string().removeprefix("CN=")
    return _file(der, name)
