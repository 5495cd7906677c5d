"""A relay in front of a real KMS, which counts what passes and can spoil it."""

import json
import ssl
import threading
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ska.server.vault import kms_config


class Relay(ThreadingHTTPServer):
    """`config` is a --kms file. `spoil` may edit a request's items, and `answer` replaces one."""

    def __init__(self, kms, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = kms_config.load(kms.config)
        self.spoil = self.answer = None
        self.connections = 0
        self.batches = []
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(kms.directory / "server.pem", kms.directory / "server.key")
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.config = folder / "relay.toml"
        self.config.write_text(
            f'url = "https://127.0.0.1:{self.server_port}"\nca = "{self.upstream.ca}"\n'
            f'certificate = "{self.upstream.certificate}"\nkey = "{self.upstream.key}"\n'
        )

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def setup(self):
        super().setup()
        self.server.connections += 1

    def do_POST(self):
        relay = self.server
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        items = message["value"][1:]
        relay.batches.append([item["value"][0]["value"] for item in items])
        if relay.spoil:
            relay.spoil(items)
        status, body = relay.answer or self._forward(json.dumps(message))
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _forward(self, body):
        upstream = self.server.upstream
        connection = HTTPSConnection(*upstream.address, context=upstream.tls())
        try:
            connection.request("POST", self.path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def log_message(self, *_):
        pass
