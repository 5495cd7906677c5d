"""URLs as users type them, and clients' addresses as proxies give them."""

import socket

import pytest
from aiohttp.test_utils import make_mocked_request

from ska.common import listener
from ska.common.addresses import read_server_url
from ska.errors import ConfigError
from ska.server import config
from ska.server.http import entrance, forwarding
from ska.server.http.forwarding import BadHeader, Header
from tests.harness import configure

V2 = b"\r\n\r\n\0\r\nQUIT\n"


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        (" HTTPS://SKA.Example.org/\n", "https://ska.example.org:443"),
        ("\u200bhttp://ska\u00a0", "http://ska:80"),
        ("https://ska.example.org.:8443", "https://ska.example.org.:8443"),
        ("https://_key_server-:", "https://_key_server-:443"),
        ("https://Bücher.example", "https://xn--bcher-kva.example:443"),
        ("https://faß。example", "https://xn--fa-hia.example:443"),
        ("https://%73ka:08443", "https://ska:8443"),
        ("https:/ska", "https://ska:443"),
        ("https://127.1", "https://127.0.0.1:443"),
        ("https://0x7f.0.0.010", "https://127.0.0.8:443"),
        ("https://2130706433", "https://127.0.0.1:443"),
        ("https://1.example", "https://1.example:443"),
        ("https://[2001:DB8:0::1]:1", "https://[2001:db8::1]:1"),
        ("https://ska//a/./b/../clés%20/", "https://ska:443/a/cl%C3%A9s%20"),
    ],
)
def test_a_url_that_curl_takes_is_accepted(typed, read):
    assert str(read_server_url(typed)) == str(read_server_url(read)) == read


@pytest.mark.parametrize(
    ("typed", "fault"),
    [
        *(
            (f"https://{host}:1", "no device can reach")
            for host in ("0.0.0.0", "0", "0x0.0", "[::]", "[::ffff:0.0.0.0]")
        ),
        *(
            (f"http://{host}", "multicast")
            for host in ("224.0.0.1", "255.255.255.255", "[ff02::1]")
        ),
        *((url, "does not start with") for url in ("", "ska:8443", "ftp://ska", "<https://ska>")),
        *((f"https://ska:{port}", "port") for port in ("0", "65536", "x", "-1", "８")),
        *((f"https://{host}", "neither") for host in ("*", "a..b", "a,b", "a" * 64, "a%2fb", ".")),
        ("https://[fe80::1]", "link-local"),
        ("https://[fe80::1%25eth0]", "interface"),
        ("https://[ska]", "no IPv6"),
        ("https://2001:db8::1", "colon"),
        ("https://10.0.0.256", "no IPv4"),
        ("https://:8443", "no host"),
        ("https://ska example", "space"),
        ("https://ska:hunter2@ska", "user name"),
        ("https://ska/?key=hunter2", "query"),
    ],
)
def test_any_other_is_refused_with_its_fault(typed, fault):
    with pytest.raises(ConfigError, match=f"{fault}.*; ") as error:
        read_server_url(typed)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"proxy_ca": "system"}, "add listen"),
        ({"proxies": ["proxy.example"]}, "addresses or networks"),
        ({"client_address": "X Real"}, "header's name"),
        ({"ca_generations": [0]}, "ca_generations must be"),
        ({"urls": ["https://0.0.0.0:8443"]}, "`listen`"),
    ],
)
def test_a_setting_that_cannot_work_is_named(tmp_path, settings, cause):
    (tmp_path / config.FILE).write_text('urls = ["https://ska"]\n')
    configure(tmp_path, **settings)
    with pytest.raises(ConfigError, match=cause):
        config.load(tmp_path)


@pytest.mark.parametrize(
    ("header", "client"),
    [
        (b"PROXY TCP4 192.0.2.1 10.0.0.1 1024 443\r\n", "192.0.2.1"),
        (b"PROXY TCP6 ::ffff:192.0.2.1 ::1 1024 443\r\n", "192.0.2.1"),
        (b"PROXY UNKNOWN\r\n", ""),
        (V2 + b"\x21\x11\0\x10" + socket.inet_aton("192.0.2.1") + bytes(12), "192.0.2.1"),
        (V2 + b"\x21\x21\0\x24" + bytes(15) + b"\2" + bytes(20), "::2"),
        (V2 + b"\x20\0\0\0", ""),
    ],
)
def test_a_header_of_the_proxy_protocol_is_read_only_when_whole(header, client):
    assert forwarding.read_header(header + b"POST /") == Header(len(header), client)
    assert {forwarding.read_header(header[:end]) for end in range(len(header))} == {None}


@pytest.mark.parametrize(
    "header",
    [
        b"PROXY TCP4 name 10.0.0.1 1 2\r\n",
        b"PROXY UNKNOWN " + b"x" * 100,
        V2 + b"\x11\x11\0\x0c" + bytes(12),
        V2 + b"\x21\x11\0\4" + bytes(12),
        V2 + b"\x21\x11\xff\xff",
    ],
)
def test_a_malformed_one_is_refused(header):
    with pytest.raises(BadHeader):
        forwarding.read_header(header)


@pytest.mark.parametrize(
    ("name", "value", "client"),
    [
        ("X-Forwarded-For", "192.0.2.9, 192.0.2.1:77, 10.0.0.2", "192.0.2.1"),
        ("X-Forwarded-For", "192.0.2.9, <script>", "10.0.0.1"),
        ("X-Real-IP", "2001:db8::1", "2001:db8::1"),
        ("Forwarded", 'for=192.0.2.9, for="[2001:db8::1]:77";proto=https', "2001:db8::1"),
    ],
)
def test_a_header_counts_only_from_a_listed_proxy(monkeypatch, name, value, client):
    settings = config.Config(
        written_urls=("http://ska",), written_proxies=("10.0.0.0/24",), client_address=name
    )
    request = make_mocked_request("POST", "/", {name: value})
    for peer, certified, expected in (
        ("10.0.0.1", False, client),
        ("10.0.1.1", False, "10.0.1.1"),
        ("10.0.0.1", True, "10.0.0.1"),
    ):
        monkeypatch.setattr(listener, "client_of", lambda _, peer=peer: peer)
        monkeypatch.setattr(entrance, "is_certified", lambda _, certified=certified: certified)
        assert entrance.Entrance(settings).client(request) == expected
