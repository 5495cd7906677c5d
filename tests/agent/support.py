import re
import ssl
from functools import partial

import httpx

from tests.harness import services

wait_for = partial(services.wait_for, what="the agents")

DAMAGE = {
    "empty": lambda whole: b"",
    "cut short": lambda whole: whole[:-20],
    "altered": lambda whole: whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:],
    "hollow": lambda whole: b"{}",
}


def home_of(site, name):
    """Enrol a device, and leave its home to an agent."""
    with site.enrol(name, home=site.scratch / name):
        return site.scratch / name


def context(trusted, own=None):
    made = ssl.create_default_context(cafile=trusted / "ca.pem")
    made.verify_flags |= ssl.VERIFY_X509_STRICT
    if own:
        made.load_cert_chain(own / "cert.pem", own / "key.pem")
    return made


def client(agent, context=None):
    return httpx.Client(
        base_url=f"https://127.0.0.1:{agent.port}",
        verify=context or agent.context(),
        trust_env=False,
        timeout=60,
    )


def etsi_agree(issuer_get, issuer, collector_get, collector):
    keys = issuer_get(f"/api/v1/keys/{collector}/enc_keys").raise_for_status().json()
    return (
        collector_get(f"/api/v1/keys/{issuer}/dec_keys?key_ID={keys['keys'][0]['key_ID']}").json()
        == keys
    )


def metric(text, name):
    return float(re.search(rf"(?m)^ska_agent_{re.escape(name)} (.*)", text)[1])
