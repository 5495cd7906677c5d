"""Behind HAProxy, nginx and Caddy, set up as the guide says."""

import ssl

import httpx
import pytest

from ska.errors import ConfigError, SkaError, Unavailable
from ska.protocol import envelope
from ska.protocol.invite import Invite
from ska.server import Server
from ska.server.throwaway import probe_context
from tests.harness.services import wait_for
from tests.networks.proxies import Front
from tests.networks.support import restart, serving, use_everything
from tests.server.support import log_of

CLIENT, FORGED = "127.0.0.7", "192.0.2.1"
PROXIES = ["127.0.0.1"]


def refusals(site):
    return [line["client"] for line in log_of(site.nodes[0]) if line.get("status") == 403]


def client_seen(site, url, verify):
    """Whom the server takes a request from `CLIENT` for, which says that it is from another."""
    before = len(refusals(site))
    with httpx.Client(transport=httpx.HTTPTransport(verify, local_address=CLIENT)) as client:
        client.post(url + envelope.PATH, headers={"X-Forwarded-For": FORGED}, timeout=60)
    return wait_for(lambda: refusals(site)[before:], "the log", 30)[0]


@pytest.mark.parametrize("name", ["HAProxy", "nginx", "Caddy"])
def test_a_fleet_works_behind_a_proxy_that_ends_tls(deploy, tmp_path, name):
    site = serving(deploy, proxies=PROXIES)
    front = Front(name, tmp_path, site.port)
    # Or it would take seconds to report that the server is down.
    front.settings += "    retries 0\n" * (name == "HAProxy")
    with front:
        url = f"https://localhost:{front.port}/keys"
        site.configure(urls=[url], proxy_ca=str(front.ca))
        invite = site.invite()
        with pytest.raises(
            Unavailable, match=r"a proxy answered .* 50[23]; check that `ska serve`"
        ):
            site.use(invite, tmp_path / "home")
        site.start().use(invite, tmp_path / "home")
        use_everything(site)
        trusting = ssl.create_default_context(cafile=front.ca)
        assert client_seen(site, url, trusting) == CLIENT
        assert httpx.get(url + "/health", verify=trusting).status_code == 404
    # Only a listed proxy is believed.
    assert client_seen(site, f"http://127.0.0.1:{site.port}", False) == CLIENT


@pytest.mark.parametrize("version", ["send-proxy-v2", "send-proxy"])
def test_mutual_tls_passes_through_with_the_proxy_protocol(deploy, tmp_path, version):
    site = serving(deploy, proxies=PROXIES, client_address="proxy-protocol")
    front = Front("HAProxy with mutual TLS", tmp_path, site.port)
    front.settings = front.settings.replace("send-proxy-v2", version)
    url = f"https://localhost:{front.port}"
    site.configure(urls=[url])
    with front:
        site.start()
        assert client_seen(site, url, probe_context(site.path)) == CLIENT
        if version.endswith("v2"):
            use_everything(site)
        else:
            invite = site.invite()
            restart(site, proxies=["192.0.2.0/24"])
            with pytest.raises(Unavailable, match="cannot reach"):
                site.use(invite)


def test_the_systems_cas_count_only_for_the_right_name(deploy, tmp_path, monkeypatch):
    site = serving(deploy)
    with Front("nginx", tmp_path, site.port) as front:
        site.configure(urls=[f"https://localhost:{front.port}/keys"], proxy_ca="system")
        invite = site.start().invite()
        with pytest.raises(Unavailable, match="wrong certificate"):
            site.use(invite)
        monkeypatch.setenv("SSL_CERT_FILE", str(front.ca))
        with pytest.raises(Unavailable, match="mismatch"):
            site.use(invite, url=f"https://127.0.0.1:{front.port}/keys")
        site.use(invite).sync()


def test_a_fleet_moves_behind_a_proxy_and_follows_its_new_ca(deploy, tmp_path):
    site = serving(deploy).start()
    alice, asleep = site.enrol(), site.enrol()
    with Front("nginx", tmp_path, site.port) as front:
        url = f"https://localhost:{front.port}/keys"
        both = tmp_path / "both.pem"
        both.write_bytes(front.ca.read_bytes())
        front.new_ca()  # Served from its restart on.
        both.write_bytes(both.read_bytes() + front.ca.read_bytes())
        restart(site, urls=[url], proxy_ca=str(both))
        alice.sync(), alice.sync()
        assert alice.status().urls == (url,)
        front.restart()
        alice.sync()
        with pytest.raises(SkaError, match="wrong certificate"):
            asleep.sync(url=url)
        asleep.sync(url=url, proxy_ca=front.ca), asleep.sync()
        assert asleep.status().urls == (url,)


def test_only_the_certificates_in_a_proxys_file_reach_a_device(site, tmp_path):
    whole, file = (site.path / "probe.pem").read_text(), tmp_path / "ca"
    certificate = whole[whole.index("-----BEGIN CERT") :]
    windows = whole.replace("\n", "\r\n")
    der = ssl.PEM_cert_to_DER_cert(certificate)
    for saved in (whole.encode(), windows.encode("utf-8-sig"), windows.encode("utf-16"), der):
        file.write_bytes(saved)
        site.configure(proxy_ca=str(file), listen="127.0.0.1:1")
        assert Invite.decode(site.invite().read_bytes()).proxy_ca == certificate.encode()
    for bad, cause in ((site.path / "ca.key", "no certificate"), (tmp_path / "x", "cannot read")):
        with pytest.raises(ConfigError, match=cause):
            Server.init(tmp_path / "new", "https://a.example", proxy_ca=bad)
    assert not (tmp_path / "new").exists()
