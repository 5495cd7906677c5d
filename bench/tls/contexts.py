"""OpenSSL contexts that allow exactly one contender.

pyOpenSSL has no public calls for groups, signature schemes, host names or external PSKs. This is
the one module that reaches past it to the binding.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cryptography.hazmat.bindings.openssl.binding import Binding
from OpenSSL import SSL

from bench.tls.chains import SERVER_NAME
from bench.tls.contenders import SCHEMES, Contender

_ffi: Any = Binding.ffi
_lib: Any = Binding().lib

CIPHER_SUITE = "TLS_AES_256_GCM_SHA384"
_CIPHER_SUITE_ID = b"\x13\x02"
# Without this mode OpenSSL rebuilds and verifies its own chain in every handshake.
_SSL_MODE_NO_AUTO_CHAIN = 0x8


def openssl_version() -> str:
    return SSL.OpenSSL_version(SSL.OPENSSL_VERSION).decode()


def supports_group(group: str) -> bool:
    context = SSL.Context(SSL.TLS_METHOD)
    supported = _lib.SSL_CTX_set1_curves_list(context._context, group.encode())
    _lib.ERR_clear_error()
    return bool(supported)


def _require(result: int, what: str) -> None:
    if result != 1:
        _lib.ERR_clear_error()
        raise ValueError(f"{openssl_version()} refused {what}")


def _base(contender: Contender) -> SSL.Context:
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_3_VERSION)
    context.set_tls13_ciphersuites(CIPHER_SUITE.encode())
    context.set_mode(_SSL_MODE_NO_AUTO_CHAIN)
    # Every connection is a first one, so nothing is spent on resumption.
    context.set_options(SSL.OP_NO_TICKET)
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    group = contender.group.encode()
    _require(_lib.SSL_CTX_set1_curves_list(context._context, group), contender.group)
    return context


def certificate_context(contender: Contender, folder: Path, *, server: bool) -> SSL.Context:
    """A context for one end, from the files of `write_credentials`."""
    context = _base(contender)
    scheme = SCHEMES[contender.signer]
    _require(_lib.SSL_CTX_set1_sigalgs_list(context._context, scheme.encode()), scheme)
    if server or contender.mutual:
        own = str(folder / ("server.pem" if server else "client.pem"))
        context.use_certificate_chain_file(own)
        context.use_privatekey_file(own)
    if not server or contender.mutual:
        context.load_verify_locations(str(folder / "root.pem"))
        context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT)
    if not server:
        checks, name = _lib.SSL_CTX_get0_param(context._context), SERVER_NAME.encode()
        _require(_lib.X509_VERIFY_PARAM_set1_host(checks, name, len(name)), SERVER_NAME)
    return context


def _session(ssl: Any, key: bytes) -> Any:
    """OpenSSL takes an external PSK in the form of a session, and frees it."""
    session = _lib.Cryptography_SSL_SESSION_new()
    _require(_lib.SSL_SESSION_set1_master_key(session, key, len(key)), "the PSK")
    _lib.SSL_SESSION_set_cipher(session, _lib.SSL_CIPHER_find(ssl, _CIPHER_SUITE_ID))
    _lib.SSL_SESSION_set_protocol_version(session, SSL.TLS1_3_VERSION)
    return session


def psk_client_context(
    contender: Contender,
    issue: Callable[[], tuple[bytes, bytes]],
    on_error: Callable[[BaseException], None],
) -> SSL.Context:
    """A client that offers, in each handshake, the identity and key that `issue` returns."""
    context = _base(contender)
    # No root is trusted, so a server that answers with a certificate is refused.
    context.set_verify(SSL.VERIFY_PEER)
    # OpenSSL holds only pointers to the callback and to the identity.
    held: dict[str, Any] = {}
    context.set_app_data(held)

    def use_session(ssl: Any, _digest: Any, identity: Any, length: Any, session: Any) -> int:
        name, key = issue()
        identity[0] = held["identity"] = _ffi.new("unsigned char[]", name)
        length[0] = len(name)
        session[0] = _session(ssl, key)
        return 1

    held["callback"] = _ffi.callback(
        "int(SSL *, const EVP_MD *, const unsigned char **, size_t *, SSL_SESSION **)",
        use_session,
        onerror=lambda _type, error, _traceback: on_error(error),
    )
    _lib.SSL_CTX_set_psk_use_session_callback(context._context, held["callback"])
    return context


def psk_server_context(
    contender: Contender,
    collect: Callable[[bytes], bytes],
    on_error: Callable[[BaseException], None],
) -> SSL.Context:
    """A server with no certificate, which asks `collect` for the key of the identity offered."""
    context = _base(contender)

    def find_session(ssl: Any, identity: Any, length: int, session: Any) -> int:
        session[0] = _session(ssl, collect(_ffi.buffer(identity, length)[:]))
        return 1

    callback = _ffi.callback(
        "int(SSL *, const unsigned char *, size_t, SSL_SESSION **)",
        find_session,
        onerror=lambda _type, error, _traceback: on_error(error),
    )
    context.set_app_data(callback)
    _lib.SSL_CTX_set_psk_find_session_callback(context._context, callback)
    return context


def used_psk(connection: SSL.Connection) -> bool:
    return bool(_lib.SSL_session_reused(connection._ssl))
