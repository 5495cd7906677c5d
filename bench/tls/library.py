"""OpenSSL's C interface: the copy inside `cryptography`, or the user's own with its providers.

Python's `ssl` has no calls for post-quantum groups, signature schemes or external PSKs, and
neither it nor pyOpenSSL can load another OpenSSL. Both copies are reached through cffi under the
same names, so all that is built on `Library` is written once.
"""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cffi
from cryptography.hazmat.bindings.openssl.binding import Binding

from bench.errors import UsageError

# What we call in a user's OpenSSL, with all its objects as opaque pointers.
_DECLARATIONS = """
typedef void SSL, SSL_SESSION, EVP_MD, ASN1_OBJECT;
const char *OpenSSL_version(int);
void *OSSL_PROVIDER_load(void *, const char *);
unsigned long ERR_get_error(void);
const char *ERR_reason_error_string(unsigned long);

void *BIO_s_mem(void), *BIO_new(void *);
int BIO_free(void *), BIO_read(void *, void *, int), BIO_write(void *, const void *, int);

void *EVP_PKEY_CTX_new_from_name(void *, const char *, const char *);
int EVP_PKEY_keygen_init(void *), EVP_PKEY_generate(void *, void **);
void EVP_PKEY_CTX_free(void *), EVP_PKEY_free(void *), X509_free(void *);
void *EVP_get_digestbyname(const char *);
void *d2i_PrivateKey_bio(void *, void *), *d2i_X509_bio(void *, void *);
int PEM_write_bio_PrivateKey(void *, void *, void *, void *, int, void *, void *);
int i2d_X509_bio(void *, void *);
int X509_set_pubkey(void *, void *), X509_sign(void *, void *, void *);
void *X509_get0_tbs_sigalg(void *);
void X509_ALGOR_get0(void **, void *, void *, void *);
int OBJ_obj2nid(void *), OPENSSL_sk_num(void *);
const char *OBJ_nid2ln(int);
void *OPENSSL_sk_value(void *, int);
int X509_VERIFY_PARAM_set1_host(void *, const char *, size_t);

void *TLS_method(void), *SSL_CTX_new(void *), *SSL_CTX_get0_param(void *);
void SSL_CTX_free(void *), SSL_CTX_set_verify(void *, int, void *);
long SSL_CTX_ctrl(void *, int, long, const void *), SSL_ctrl(void *, int, long, const void *);
uint64_t SSL_CTX_set_options(void *, uint64_t);
int SSL_CTX_set_ciphersuites(void *, const char *);
int SSL_CTX_set_session_id_context(void *, const char *, unsigned int);
int SSL_CTX_use_certificate_chain_file(void *, const char *);
int SSL_CTX_use_PrivateKey_file(void *, const char *, int);
int SSL_CTX_load_verify_locations(void *, const char *, const char *);
void SSL_CTX_set_psk_use_session_callback(void *, void *);
void SSL_CTX_set_psk_find_session_callback(void *, void *);

void *SSL_SESSION_new(void), *SSL_get1_session(void *), *SSL_CIPHER_find(void *, const char *);
void SSL_SESSION_free(void *);
int SSL_SESSION_set1_master_key(void *, const char *, size_t);
int SSL_SESSION_set_cipher(void *, void *), SSL_SESSION_set_protocol_version(void *, int);

void *SSL_new(void *), *SSL_get_current_cipher(void *), *SSL_get0_verified_chain(void *);
void SSL_free(void *), SSL_set_bio(void *, void *, void *), SSL_set_shutdown(void *, int);
void SSL_set_connect_state(void *), SSL_set_accept_state(void *);
int SSL_set_session(void *, void *), SSL_session_reused(void *);
int SSL_do_handshake(void *), SSL_get_error(void *, int);
int SSL_read(void *, void *, int), SSL_write(void *, const void *, int);
const char *SSL_get_version(void *), *SSL_CIPHER_get_name(void *), *SSL_get0_group_name(void *);
int SSL_export_keying_material(void *, void *, size_t, const char *, size_t, void *, size_t, int);
"""
_FILES = "libssl.so", "libssl.so.*", "libssl*.dylib"
_FOLDERS = ".", "lib", "lib64", "lib/*-linux-*"


class TlsError(Exception):
    """OpenSSL refused something. The message is its own reasons."""


def find_libssl(prefix: Path) -> Path:
    """The shared library of the OpenSSL that is installed under `prefix`."""
    for folder in _FOLDERS:
        for name in _FILES:
            if found := sorted(prefix.glob(f"{folder}/{name}")):
                return found[-1].absolute()
    raise UsageError(
        f"{prefix} holds no shared libssl. Give --openssl the folder that OpenSSL is installed "
        "in, the one with bin/ and lib/."
    )


def _load(libssl: str) -> tuple[Any, Any]:
    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    try:
        c: Any = ffi.dlopen(libssl)
        functions = {name: getattr(c, name) for name in dir(c)}
    except (OSError, AttributeError) as error:
        raise UsageError(f"cannot use {libssl} ({error}). Give OpenSSL 3.2 or later.") from None
    # These are macros in C. The numbers are the SSL_CTRL_ constants of ssl.h.
    macros = {
        "SSL_CTX_set_mode": lambda ctx, mode: c.SSL_CTX_ctrl(ctx, 33, mode, ffi.NULL),
        "SSL_CTX_set_session_cache_mode": lambda ctx, mode: c.SSL_CTX_ctrl(ctx, 44, mode, ffi.NULL),
        "SSL_set_tlsext_host_name": lambda ssl, name: c.SSL_ctrl(ssl, 55, 0, name),
        "SSL_CTX_set1_curves_list": lambda ctx, names: c.SSL_CTX_ctrl(ctx, 92, 0, names),
        "SSL_CTX_set1_sigalgs_list": lambda ctx, names: c.SSL_CTX_ctrl(ctx, 98, 0, names),
        "SSL_CTX_set_min_proto_version": lambda ctx, v: c.SSL_CTX_ctrl(ctx, 123, v, ffi.NULL),
        "sk_X509_num": c.OPENSSL_sk_num,
        "sk_X509_value": c.OPENSSL_sk_value,
        "Cryptography_SSL_SESSION_new": c.SSL_SESSION_new,
    }
    return ffi, SimpleNamespace(**functions, **macros, keeps_it_loaded=c)


class Library:
    """`c` holds the functions. Load a user's OpenSSL only in a process started for it."""

    def __init__(self, libssl: str | None = None, providers: Sequence[str] = ()) -> None:
        self.shipped = libssl is None
        self.ffi, self.c = _load(libssl) if libssl else (Binding.ffi, Binding().lib)
        self.version = self.text(self.c.OpenSSL_version(0))
        self._buffer = self.ffi.new_allocator(should_clear_after_alloc=False)
        # Naming any provider switches off the loading of the default one.
        for name in ["default", *providers] if providers else []:
            if not self.c.OSSL_PROVIDER_load(self.ffi.NULL, name.encode()):
                raise UsageError(
                    f"{self.version} cannot load the provider {name} ({self.reasons()}). Give "
                    "the path of a provider that was built for this OpenSSL."
                )

    def text(self, string: Any) -> str:
        return str(self.ffi.string(string).decode()) if string else "none"

    def buffer(self, size: int) -> Any:
        return self._buffer("unsigned char[]", size)

    def reasons(self) -> str:
        """Empty OpenSSL's queue of errors."""
        found = map(self.c.ERR_reason_error_string, iter(self.c.ERR_get_error, 0))
        return ", ".join(dict.fromkeys(map(self.text, filter(None, found)))) or "no reason given"

    def require(self, result: Any, what: str) -> Any:
        """Return `result`, unless it is one of OpenSSL's ways to fail."""
        if not result or (isinstance(result, int) and result < 0):
            raise TlsError(f"{self.version} refused {what}: {self.reasons()}")
        return result

    def drain(self, bio: Any, size: int) -> bytes:
        """Up to `size` of the bytes that wait in a memory BIO."""
        buffer = self.buffer(size)
        return bytes(self.ffi.buffer(buffer, max(0, self.c.BIO_read(bio, buffer, size))))
