"""One TLS connection over a blocking socket."""

import hashlib
import socket
from collections.abc import Callable
from typing import Any

from bench.tls.chains import SERVER_NAME
from bench.tls.contexts import Context
from bench.tls.library import TlsError
from bench.tls.stand_ins import Flight

CHUNK_BYTES = 256 * 1024
RECORD_BYTES = 16 * 1024
_SSL_ERROR_WANT_READ = 2
_SSL_SHUT_DOWN_BOTH_WAYS = 3
_EXPORTER_LABEL = b"EXPERIMENTAL bench"


class Stream:
    """OpenSSL writes to memory, so each flight reaches TCP in one piece and fills whole segments.

    Writing to the socket itself, it would spend the congestion window on part-filled ones.
    """

    def __init__(self, context: Context, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sent = self.received = 0
        self._context, self._socket, self._library = context, sock, context.library
        self._c = c = context.library.c
        self._ssl = context.library.ffi.gc(c.SSL_new(context.pointer), c.SSL_free)
        self._incoming, self._outgoing = c.BIO_new(c.BIO_s_mem()), c.BIO_new(c.BIO_s_mem())
        c.SSL_set_bio(self._ssl, self._incoming, self._outgoing)
        self._record = context.library.buffer(RECORD_BYTES)
        self._filler_to_send = self._filler_to_skip = 0

    def connect(self) -> None:
        """The client's handshake. Its last flight waits for the next flush."""
        hello, answer, last = self._context.flights
        self._c.SSL_set_tlsext_host_name(self._ssl, SERVER_NAME.encode())
        if self._context.session:
            self._c.SSL_set_session(self._ssl, self._context.session)
        self._c.SSL_set_connect_state(self._ssl)
        self._prepare(hello)
        self._await(answer, self._finished)
        self._prepare(last)

    def accept(self) -> None:
        """The server's handshake."""
        hello, answer, last = self._context.flights
        self._c.SSL_set_accept_state(self._ssl)
        self._await(hello, self._answered)
        self._prepare(answer)
        self._await(last, self._finished)

    def write(self, data: bytes) -> None:
        """Encrypt `data`, which waits for the next flush."""
        self._library.require(self._c.SSL_write(self._ssl, data, len(data)), "to write")

    def flush(self) -> None:
        # Room for a chunk with its record headers and tags, and for the longest flight.
        data = self._library.drain(self._outgoing, 2 * CHUNK_BYTES)
        if data := bytes(self._filler_to_send) + data:
            self._filler_to_send = 0
            self._socket.sendall(data)
            self.sent += len(data)

    def read(self) -> memoryview:
        """The next record, valid until the next read."""
        while not (count := self._try(self._c.SSL_read, self._record, RECORD_BYTES)):
            self._exchange()
        return memoryview(self._library.ffi.buffer(self._record, count))

    def finish(self) -> dict[str, Any]:
        """Keep the session for resumption, and return what was negotiated."""
        c, ssl, ffi, text = self._c, self._ssl, self._library.ffi, self._library.text
        # OpenSSL discards the session of a connection that it does not see closed.
        c.SSL_set_shutdown(ssl, _SSL_SHUT_DOWN_BOTH_WAYS)
        if self._context.contender.resumed and not self._context.server:
            self._context.session = ffi.gc(c.SSL_get1_session(ssl), c.SSL_SESSION_free)
        label, secret = _EXPORTER_LABEL, self._library.buffer(32)
        exported = c.SSL_export_keying_material(ssl, secret, 32, label, len(label), ffi.NULL, 0, 0)
        self._library.require(exported, "to export a key")
        chain = c.SSL_get0_verified_chain(ssl)
        count = c.sk_X509_num(chain) if chain else 0
        return {
            "version": text(c.SSL_get_version(ssl)),
            "cipher suite": text(c.SSL_CIPHER_get_name(c.SSL_get_current_cipher(ssl))),
            "group": text(c.SSL_get0_group_name(ssl)),
            "use of a PSK": bool(c.SSL_session_reused(ssl)),
            "signature": [self._algorithm(c.sk_X509_value(chain, at)) for at in range(count)],
            "key digest": hashlib.sha256(ffi.buffer(secret)).hexdigest(),
        }

    def _algorithm(self, certificate: Any) -> str:
        c, ffi = self._c, self._library.ffi
        oid = ffi.new("ASN1_OBJECT **")
        c.X509_ALGOR_get0(oid, ffi.NULL, ffi.NULL, c.X509_get0_tbs_sigalg(certificate))
        return self._library.text(c.OBJ_nid2ln(c.OBJ_obj2nid(oid[0])))

    def _prepare(self, flight: Flight) -> None:
        for work in flight.before:
            work()
        self._filler_to_send = flight.filler

    def _await(self, flight: Flight, arrived: Callable[[], bool]) -> None:
        self._filler_to_skip = flight.filler
        while not arrived():
            self._exchange()
        for work in flight.after:
            work()

    def _finished(self) -> bool:
        return bool(self._try(self._c.SSL_do_handshake))

    def _answered(self) -> bool:
        """Whether a server has read a whole ClientHello, and so has a flight to send."""
        self._finished()
        answer = self._library.drain(self._outgoing, 2 * CHUNK_BYTES)
        return bool(answer) and self._c.BIO_write(self._outgoing, answer, len(answer)) > 0

    def _try(self, function: Callable[..., int], *arguments: object) -> int:
        """What `function` returns, or 0 if it needs more bytes from the other end."""
        if (result := function(self._ssl, *arguments)) > 0:
            return result
        if self._c.SSL_get_error(self._ssl, result) == _SSL_ERROR_WANT_READ:
            return 0
        reasons, cause = self._library.reasons(), self._context.callback_error
        self._context.callback_error = None
        raise TlsError(str(cause or reasons))

    def _exchange(self) -> None:
        """Send what is waiting, and hand OpenSSL the next bytes that arrive."""
        self.flush()
        data = self._socket.recv(CHUNK_BYTES)
        if not data:
            raise ConnectionError("the other end closed the connection")
        self.received += len(data)
        skipped = min(self._filler_to_skip, len(data))
        self._filler_to_skip -= skipped
        self._c.BIO_write(self._incoming, data[skipped:], len(data) - skipped)
