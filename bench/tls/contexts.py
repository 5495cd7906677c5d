"""OpenSSL contexts that allow exactly one contender."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bench.tls import stand_ins
from bench.tls.chains import SERVER_NAME
from bench.tls.contenders import Contender, signature_of
from bench.tls.library import Library

CIPHER_SUITE = "TLS_AES_256_GCM_SHA384"
_CIPHER_SUITE_ID = b"\x13\x02"
# From ssl.h.
_TLS1_3_VERSION = 0x0304
_SSL_MODE_NO_AUTO_CHAIN = 0x8
_SSL_OP_NO_TICKET = 1 << 14
_SSL_OP_NO_TX_CERTIFICATE_COMPRESSION = 1 << 33
_SSL_SESS_CACHE_OFF, _SSL_SESS_CACHE_SERVER = 0, 2
_SSL_VERIFY_PEER_OR_FAIL = 3
_SSL_FILETYPE_PEM = 1


def _new(library: Library) -> Any:
    c = library.c
    return library.ffi.gc(library.require(c.SSL_CTX_new(c.TLS_method()), "TLS"), c.SSL_CTX_free)


def has_group(library: Library, group: str) -> bool:
    found = library.c.SSL_CTX_set1_curves_list(_new(library), group.encode())
    library.reasons()
    return bool(found)


def has_signature(library: Library, signature: str) -> bool:
    scheme = signature_of(signature).scheme
    found = library.c.SSL_CTX_set1_sigalgs_list(_new(library), scheme.encode())
    library.reasons()
    return bool(found)


def _flights(contender: Contender) -> list[stand_ins.Flight]:
    """The client's hello, the server's answer, and the client's last flight."""
    hello, answer, last = flights = [stand_ins.Flight() for _ in range(3)]
    if contender.group_stands_in:
        stand_ins.add_key_exchange(stand_ins.STAND_IN_GROUPS[contender.group], hello, answer)
    for server, flight in (True, answer), (False, last):
        if contender.sig_stands_in and contender.shows_chain(server=server):
            verified = 1 + contender.intermediate
            stand_in = stand_ins.STAND_IN_SIGNATURES[contender.signature]
            sent = 1 if contender.cached else verified
            stand_ins.add_chain(stand_in, flight, sent=sent, verified=verified)
    return flights


class Context:
    """One end's settings for one contender. It needs one of the `use_` calls before it connects."""

    def __init__(self, library: Library, contender: Contender, *, server: bool) -> None:
        self.library, self.contender, self.server = library, contender, server
        self.flights = _flights(contender)
        self.session: Any = None
        """What a client resumes: the session of its latest connection."""
        self.callback_error: BaseException | None = None
        """Why a PSK callback failed. OpenSSL only knows that it did."""
        self._held: dict[str, Any] = {}

        c = library.c
        self.pointer = ctx = _new(library)
        c.SSL_CTX_set_min_proto_version(ctx, _TLS1_3_VERSION)
        library.require(c.SSL_CTX_set_ciphersuites(ctx, CIPHER_SUITE.encode()), CIPHER_SUITE)
        group = contender.tls_group
        library.require(c.SSL_CTX_set1_curves_list(ctx, group.encode()), group)
        # Without this mode OpenSSL rebuilds and verifies its own chain in every handshake.
        c.SSL_CTX_set_mode(ctx, _SSL_MODE_NO_AUTO_CHAIN)
        # A ticket is then a short name for a session in the server's cache, and none is sent
        # without a cache. A self-contained ticket would carry the client's certificate.
        c.SSL_CTX_set_options(ctx, _SSL_OP_NO_TICKET | _SSL_OP_NO_TX_CERTIFICATE_COMPRESSION)
        cache = _SSL_SESS_CACHE_SERVER if contender.resumed else _SSL_SESS_CACHE_OFF
        c.SSL_CTX_set_session_cache_mode(ctx, cache)
        if server and contender.resumed:
            c.SSL_CTX_set_session_id_context(ctx, b"bench", 5)
        # A PSK client trusts no root, so it refuses a server that answers with a certificate.
        if not server or (contender.mutual and not contender.external_psk):
            c.SSL_CTX_set_verify(ctx, _SSL_VERIFY_PEER_OR_FAIL, library.ffi.NULL)

    def use_certificates(self, credentials: Mapping[str, str]) -> None:
        """Take this end's part of what `chains.credentials` made."""
        c, ctx, require = self.library.c, self.pointer, self.library.require
        scheme = signature_of(self.contender.tls_signature).scheme
        require(c.SSL_CTX_set1_sigalgs_list(ctx, scheme.encode()), scheme)
        with tempfile.TemporaryDirectory(prefix="bench-tls-") as folder:
            own, trusted = Path(folder, "own.pem"), Path(folder, "trusted.pem")
            trusted.write_text(credentials["trusted"])
            null = self.library.ffi.NULL
            require(c.SSL_CTX_load_verify_locations(ctx, bytes(trusted), null), "the root")
            if chain := credentials.get("server" if self.server else "client"):
                own.write_text(chain)
                require(c.SSL_CTX_use_certificate_chain_file(ctx, bytes(own)), "the chain")
                require(
                    c.SSL_CTX_use_PrivateKey_file(ctx, bytes(own), _SSL_FILETYPE_PEM), "the key"
                )
        if not self.server:
            checks, name = c.SSL_CTX_get0_param(ctx), SERVER_NAME.encode()
            require(c.X509_VERIFY_PARAM_set1_host(checks, name, len(name)), SERVER_NAME)

    def use_psk_to_offer(self, issue: Callable[[], tuple[bytes, bytes]]) -> None:
        """Offer, in each handshake, the identity and key that `issue` returns."""

        def use_session(ssl: Any, _digest: Any, identity: Any, length: Any, session: Any) -> int:
            name, key = issue()
            identity[0] = self._held["identity"] = self.library.ffi.new("unsigned char[]", name)
            length[0] = len(name)
            session[0] = self._session_of(ssl, key)
            return 1

        kind = "int(SSL *, const EVP_MD *, const unsigned char **, size_t *, SSL_SESSION **)"
        callback = self._callback(kind, use_session)
        self.library.c.SSL_CTX_set_psk_use_session_callback(self.pointer, callback)

    def use_psk_offered(self, collect: Callable[[bytes], bytes]) -> None:
        """Ask `collect` for the key of the identity that a client offers."""

        def find_session(ssl: Any, identity: Any, length: int, session: Any) -> int:
            key = collect(self.library.ffi.buffer(identity, length)[:])
            session[0] = self._session_of(ssl, key)
            return 1

        kind = "int(SSL *, const unsigned char *, size_t, SSL_SESSION **)"
        callback = self._callback(kind, find_session)
        self.library.c.SSL_CTX_set_psk_find_session_callback(self.pointer, callback)

    def _callback(self, kind: str, function: Callable[..., int]) -> Any:
        def remember(_type: object, error: BaseException, _traceback: object) -> None:
            self.callback_error = error

        # OpenSSL holds only a pointer to it.
        self._held["callback"] = self.library.ffi.callback(kind, function, onerror=remember)
        return self._held["callback"]

    def _session_of(self, ssl: Any, key: bytes) -> Any:
        """OpenSSL takes an external PSK in the form of a session, and frees it."""
        c = self.library.c
        session = c.Cryptography_SSL_SESSION_new()
        self.library.require(c.SSL_SESSION_set1_master_key(session, key, len(key)), "the PSK")
        c.SSL_SESSION_set_cipher(session, c.SSL_CIPHER_find(ssl, _CIPHER_SUITE_ID))
        c.SSL_SESSION_set_protocol_version(session, _TLS1_3_VERSION)
        return session
