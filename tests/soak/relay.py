"""A load balancer that ends TLS, and drops or repeats a message when told to."""

import ssl
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from ska.protocol.envelope import PATH
from ska.server import directory
from ska.server.throwaway import probe_context


class Relay(ThreadingHTTPServer):
    def __init__(self, port, path, nodes, random):
        super().__init__(("127.0.0.1", port), _Handler)
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=path / directory.CA)
        self.tls.verify_mode = ssl.CERT_REQUIRED
        self.tls.load_cert_chain(path / directory.CREDENTIAL)
        self.orders = deque()
        self.is_down, self.turned_away = False, 0
        self._client = httpx.Client(verify=probe_context(path), trust_env=False, timeout=30)
        self._nodes = nodes
        self._random = random
        self._recent = deque(maxlen=50)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def carry(self, request):
        """Return the answer to pass on, or None to hang up."""
        if self.is_down:
            self.turned_away += 1
            return None
        try:
            order = self.orders.popleft()
        except IndexError:
            order = None
        self._recent.append(request)
        node = self._random.choice(self._nodes)
        if order == "dropped request":
            return None
        if order == "replayed message":
            for old in list(self._recent)[::5]:
                self._post(node, old)
        if order == "repeated message":
            with ThreadPoolExecutor() as pool:
                answers = list(pool.map(self._post, self._nodes * 2, [request] * 4))
            return self._random.choice(answers)
        answer = self._post(node, request)
        return None if order == "dropped reply" or self.is_down else answer

    def handle_error(self, *_):
        """Clients get killed in the middle of anything."""

    def server_close(self):
        self.shutdown()
        self._client.close()
        super().server_close()

    def _post(self, node, request):
        with suppress(httpx.TransportError):
            return self._client.post(node + PATH, content=request)
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        super().setup()

    def finish(self):
        super().finish()
        self.request.close()

    def do_POST(self):
        length = int(self.headers["content-length"])
        request = self.rfile.read(length)
        answer = self.server.carry(request) if len(request) == length else None
        if answer is None:
            self.close_connection = True
            return
        self.send_response_only(answer.status_code)
        self.send_header("content-length", str(len(answer.content)))
        self.end_headers()
        self.wfile.write(answer.content)
