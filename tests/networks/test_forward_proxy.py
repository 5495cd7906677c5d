"""Devices that must leave their network through a proxy."""

import pytest

from ska.common.addresses import Url
from ska.device.transport.proxies import proxy_for
from ska.errors import ConfigError, Unavailable
from tests.networks.proxies import Tinyproxy
from tests.networks.support import listening, serving, use_everything


@pytest.fixture(autouse=True)
def _no_exceptions(monkeypatch):
    """`bench` sets this, and other tests run it in this process."""
    monkeypatch.delenv("no_proxy", raising=False)


@pytest.mark.parametrize(("scheme", "other"), [("https", "http"), ("http", "https")])
def test_a_fleet_works_through_tinyproxy(deploy, tmp_path, monkeypatch, scheme, other):
    site, variable = serving(deploy, scheme).start(), f"{scheme.upper()}_PROXY"
    monkeypatch.setenv(f"{other.upper()}_PROXY", "http://127.0.0.1:1")
    with Tinyproxy(tmp_path) as proxy:
        monkeypatch.setenv(variable, f"http://ska:hunter2@127.0.0.1:{proxy.port}")
        with pytest.raises(Unavailable, match=f"{variable}.*its (user and )?password") as error:
            site.enrol()
        assert "hunter2" not in str(error.value)
        monkeypatch.setenv(variable, f"ska:pass%2Dword@127.0.0.1:{proxy.port}/")
        use_everything(site)
    where = f"127.0.0.1:{site.port}"
    asked = f"CONNECT {where}" if scheme == "https" else f"POST http://{where}/v2/messages"
    assert proxy.requests().count(asked) > 3
    invite = site.invite()
    with pytest.raises(Unavailable, match=f"through the proxy .* {variable} .* NO_PROXY"):
        site.use(invite)
    monkeypatch.setenv("NO_PROXY", "example.org, 127.0.0.0/8")
    site.use(invite).sync()


@pytest.mark.parametrize(
    ("scheme", "line"),
    [("https", b"CONNECT [::1]:8443 "), ("http", b"POST http://[::1]:8443/v2/messages ")],
)
def test_a_proxy_is_asked_for_an_ipv6_address_in_brackets(deploy, monkeypatch, scheme, line):
    site, heard = deploy(nodes=1, urls=[f"{scheme}://[::1]:8443"]), []
    with listening(lambda connection: heard.append(connection.recv(4096))) as port:
        monkeypatch.setenv(f"{scheme}_proxy", f"127.0.0.1:{port}")
        with pytest.raises(Unavailable, match="through the proxy"):
            site.enrol()
    assert heard[0].startswith(line)


@pytest.mark.parametrize(
    ("listed", "direct", "proxied"),
    [
        ("*", "ska.example", None),
        ("", None, "ska.example"),
        ("a.test, Example.org", "ska.example.org.", "badexample.org"),
        (".example.org", "example.org", "example.org.test"),
        ("*.example.org", "ska.example.org", "org"),
        ("example.org:8443", "example.org:8443", "example.org:443"),
        ("10.0.0.0/8 a.test", "10.1.2.3", "11.1.2.3"),
        ("0.0.1,10.0.0.2", "10.0.0.2", "10.0.0.1"),
        ("fd00::/8,", "[fd00::1]", "[fc00::1]"),
        ("::1", "[::1]", "[::2]"),
        ("[::1]:443", "[::1]", "[::1]:1"),
    ],
)
def test_no_proxy(monkeypatch, listed, direct, proxied):
    monkeypatch.setenv("https_proxy", "http://proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", listed)
    assert not direct or not proxy_for(Url.read(f"https://{direct}"))
    assert not proxied or "proxy.example:3128" in proxy_for(Url.read(f"https://{proxied}")).name


@pytest.mark.parametrize("value", ["socks5://u:hunter2@proxy:1080", "http://u:hunter2@proxy:x"])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(monkeypatch, value):
    monkeypatch.setenv("HTTPS_PROXY", value)
    with pytest.raises(ConfigError, match="in HTTPS_PROXY") as error:
        proxy_for(Url.read("https://ska.example"))
    assert "hunter2" not in str(error.value)
