from base64 import b64encode

import pytest

from ska.agent import config
from ska.agent.outputs.settings import WireGuard
from ska.errors import ConfigError

ONE, TWO, ZERO = (b64encode(bytes([n]) * 32).decode() for n in (1, 2, 0))
PEERS = "[wireguard.wg0.peers]\n"


def load(tmp_path, text):
    (tmp_path / "agent.toml").write_bytes(text.encode())
    return config.load(tmp_path / "agent.toml", "alice")


def test_defaults_are_loopback_daily_and_two_minutes(tmp_path):
    loaded = load(tmp_path, f'\ufeff{PEERS}Bob = " {ONE} "\n'.replace("\n", "\r\n"))
    assert (loaded.listen.host, loaded.rekey_every) == ("127.0.0.1", 86_400)
    assert loaded.outputs == (
        WireGuard("wg0", 51900, (120, 180), (("bob", bytes([1]) * 32, None),)),
    )


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("bob.example", ("bob.example", 7)),
        ("192.0.2.1:9", ("192.0.2.1", 9)),
        ("2001:db8::1", ("2001:db8::1", 7)),
        ("[2001:db8::1]", ("2001:db8::1", 7)),
        ("[2001:db8::1]:9", ("2001:db8::1", 9)),
    ],
)
def test_an_address_needs_no_port(tmp_path, text, address):
    peer = f'bob = {{ public_key = "{ONE}", address = "{text}" }}'
    loaded = load(tmp_path, f"[wireguard.wg0]\nport = 7\n{PEERS}{peer}")
    assert loaded.outputs[0].peers[0].address == address


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("format = 2", "format is not a number up to 1"),
        ('listn = "x:1"', "did you mean listen"),
        ("listen = 8014", "must be an address"),
        ('listen = "localhost"', "not an address"),
        ("rekey_every = 0", "rekey_every must be a time"),
        ('[wireguard.wg0]\npeers = "some"', 'must be "all"'),
        (f'[wireguard.wg0]\nexcept = ["{ONE}"]', "goes only with"),
        (f'[wireguard.wg0]\npeers = "all"\nexcept = ["{ONE[1:]}"]', "under except is not one"),
        ('[file.x]\npeer = "bob"', "path of .file.x. is missing"),
        ('[file.x]\npeer = "bob"\npath = "k"\nrun = "true"', "must be a list"),
        ('[file.x]\npeer = "bob"\npath = "k"\n[file.y]\npeer = "c"\npath = "./k"', "same path"),
        ('[strongswan.x]\npeer = "Alice"', "device at the far end"),
        ('hosts = "a"', "must be a list"),
        ('wireguard = "wg0"', "must be a section"),
        ("[wireguard.wg0]", "has no peers"),
        ('[wireguard."-x"]', "not an interface name"),
        ("[wireguard.wg0]\nperiod = 60\nmax_age = 60", "longer than its period"),
        (f'[wireguard.wg0]\nbob = "{ONE}"', "not a setting of"),
        (f'{PEERS}bob = "{ONE[1:]}"', "public key of bob is not one"),
        (f'{PEERS}bob = "{ZERO}"', "public key of bob is not one"),
        (f'{PEERS}bob.lab = "{ONE}"', "quotes around a name that has dots"),
        (f'{PEERS}alice = "{ONE}"', "device at the far end"),
        (f'{PEERS}bob = "{ONE}"\ncarol = "{ONE}"', "same name or public key"),
        (f'{PEERS}bob = "{ONE}"\nBob = "{TWO}"', "same name or public key"),
        (f'{PEERS}bob = "{ONE}"\n[wireguard.wg1.peers]\nbob = "{TWO}"', "same port"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_quoted(tmp_path, text, words):
    with pytest.raises(ConfigError, match=words) as caught:
        load(tmp_path, text)
    assert ONE[1:] not in str(caught.value)
