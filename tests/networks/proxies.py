"""Real proxies on loopback. Those in front of a server run the settings that the guide prints."""

import os
import re
import shutil
import socket
import subprocess

import pytest

from ska.common.pki import CertificateAuthority
from tests.harness.services import CACHE, ROOT, Service

GUIDE = ROOT / "docs/guides/proxies.md"
_NGINX = """\
daemon off; master_process off; pid {0}/nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path {0}; proxy_temp_path {0}; fastcgi_temp_path {0};
    uwsgi_temp_path {0}; scgi_temp_path {0};
    {1}
}}
"""
_CADDY = "{\n\tadmin off\n\tauto_https off\n\tdefault_bind 127.0.0.1\n}\n"


def program(name):
    folders = [str(CACHE / "proxies/usr" / each) for each in ("bin", "sbin")]
    found = shutil.which(name, path=os.pathsep.join([*folders, os.environ["PATH"]]))
    return found or pytest.skip(f"{name} is not installed; run .ci/setup.d/networks.sh")


def printed(heading):
    """The first block of settings under that heading of the guide."""
    return re.search(rf"(?ms)^#+ {heading}\n.*?^```\w*\n(.*?)^```", GUIDE.read_text())[1]


class _Proxy(Service):
    def spawn(self, **streams):
        folders = dict.fromkeys(("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(self.directory))
        return subprocess.Popen(self.command(), env=os.environ | folders, **streams)

    def ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def write(self, text):
        (file := self.directory / "settings").write_text(text)
        return file


class Front(_Proxy):
    """Listens for `localhost`, and passes on to the port `upstream`. `ca` is a file."""

    def __init__(self, heading, directory, upstream):
        super().__init__(directory)
        self._program, self._kind = program(heading.split()[0].lower()), heading.split()[0]
        self.ca, self._credential = self.directory / "ca.pem", self.directory / "site.pem"
        self.settings, pem = printed(heading), self._credential
        for shown, real in {
            "/etc/ssl/private/ska.pem": pem,
            "ska.example.org {": f"localhost:{self.port} {{\n\ttls {pem} {pem}",
            "127.0.0.1:8080": f"127.0.0.1:{upstream}",
            "listen 443": f"listen 127.0.0.1:{self.port}",
            "bind :443": f"bind 127.0.0.1:{self.port}",
        }.items():
            self.settings = self.settings.replace(shown, str(real))
        self.new_ca()

    def new_ca(self):
        authority = CertificateAuthority.create(f"Proxy CA {os.urandom(4).hex()}")
        self.ca.write_bytes(authority.certificate)
        self._credential.write_bytes(authority.credential("proxy", ["localhost"]).reveal())

    def command(self):
        if self._kind == "nginx":
            file = self.write(_NGINX.format(self.directory, self.settings))
            return [self._program, "-e", "stderr", "-c", file]
        if self._kind == "Caddy":
            file = self.write(_CADDY + self.settings)
            return [self._program, "run", "--adapter", "caddyfile", "--config", file]
        return [self._program, "-db", "-f", self.write("global\n  maxconn 100\n" + self.settings)]


class Tinyproxy(_Proxy):
    def command(self):
        lines = (
            f"Port {self.port}",
            "Listen 127.0.0.1",
            "LogLevel Connect",
            "BasicAuth ska pass-word",
        )
        return [program("tinyproxy"), "-d", "-c", self.write("\n".join(lines) + "\n")]

    def requests(self):
        return re.findall(r"Request \(file descriptor \d+\): (\w+ \S+)", self.log.read_text())
