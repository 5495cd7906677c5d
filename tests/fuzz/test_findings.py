"""Each input that once escaped a parser as a foreign exception. All must now be refused."""

import base64
import json
import re
import ssl
from functools import reduce
from operator import getitem

import pytest

from ska.protocol.encoding import join, split
from tests.fuzz import targets
from tests.fuzz.lab import Lab

INFINITY, NAN = float("inf"), float("nan")
LONG_NUMBER = b"0x" + b"f" * 4000


def whole(data):
    return lambda _seed: data


def swap(old, new):
    def change(seed):
        assert old in seed
        return seed.replace(old, new, 1)

    return change


def setting(name, value):
    return lambda seed: re.sub(rb"(?m)^%s = .*" % name, b"%s = %s" % (name, value), seed)


def member(*path, to):
    """Replace a member of a JSON seed. `to` is a value, or a function of the old one."""

    def change(seed):
        document = json.loads(seed)
        parent = reduce(getitem, path[:-1], document)
        parent[path[-1]] = to(parent[path[-1]]) if callable(to) else to
        return json.dumps(document).encode()

    return change


def field(*path, to):
    """The same, for the nested fields of the protocol's encoding."""

    def change(seed):
        if not path:
            return to(seed) if callable(to) else to
        fields = split(seed)
        fields[path[0]] = field(*path[1:], to=to)(fields[path[0]])
        return join(*fields)

    return change


def in_pem(change):
    def rewrite(pem):
        begin, *body, end = pem.strip().splitlines()
        der = change(base64.b64decode("".join(body)))
        return f"{begin}\n{base64.encodebytes(der).decode()}{end}\n"

    return rewrite


def shortened(keys):
    return dict.fromkeys(keys, "AAAA")


def first_certificate(change):
    def rewrite(seed):
        der = ssl.PEM_cert_to_DER_cert(seed[seed.index(b"-----BEGIN CERT") :].decode())
        return ssl.DER_cert_to_PEM_cert(change(der)).encode()

    return rewrite


UNKNOWN_VERSION = swap(bytes.fromhex("a003020102"), bytes.fromhex("a003020109"))
UNKNOWN_ALGORITHM = swap(bytes.fromhex("2a8648ce3d0201"), bytes.fromhex("2a8648ce3d0209"))
BAD_NAME = swap(b"\x0c\x15SKA agent", b"\x0c\x15\xffKA agent")
# An Ed448 key with the 32 bytes of an Ed25519 key.
SHORT_ED448_KEY = bytes.fromhex("302e020100300506032b657104220420") + bytes(32)
TALL_NODE = base64.b64encode(b"\0\0\0\x80" + bytes(32)).decode()

# Target: the case, what is wrong, and how to make the input from the case's first seed.
FINDINGS = {
    "invites": [
        ("payload", "binary CA", field(3, to=b"\xf9")),
        ("payload", "no CA", field(3, to=b"")),
    ],
    "server-config": [("ska.toml", "long number", setting(b"format", LONG_NUMBER))],
    "kms-file": [("client.pem", "version", first_certificate(UNKNOWN_VERSION))],
    "vault": [
        ("vault.json", "nesting", whole(b"[" * 5000)),
        ("vault.json", "short keys", member("keys", to=shortened)),
    ],
    "authority": [("checked", "short salt", member("salt", to="AAAA"))],
    "backups": [
        ("pages", "empty page", field(0, to=b"")),
        ("pages", "unknown kind", field(0, 0, to=b"other")),
        ("pages", "extra column", field(0, 1, to=lambda row: row + join(b""))),
        ("pages", "text", field(0, 1, 1, to=b"t\xd7")),
    ],
    "homes": [
        ("device.json", "lifetime", member("link_lifetime", to=10**400)),
        ("device.json", "counter", member("chain", 0, 0, to=2**63)),
        ("device.json", "time", member("keyed", 4, to=NAN)),
        ("device.json", "no signing keys", member("signature_keys", to=[])),
        ("device.json", "short signing key", member("signature_keys", 0, to="AAAA")),
        ("bob.links", "link id", member("outgoing", 0, 0, to=2**63)),
        ("bob.links", "height", member("outgoing", 0, 3, to=TALL_NODE)),
        ("changes", "name", member("changes", to={"\ud800": {}})),
        ("changes", "no object", member("changes", "bob.links", to=[1])),
        ("changes", "path", member("changes", to=lambda old: {"../x.links": old["bob.links"]})),
        ("pending fetch", "no URL", member("routes", 0, 0, to=[])),
        ("pending fetch", "no route", member("routes", to=[])),
        ("pending fetch", "chain", member("chain", to=0)),
        ("pending fetch", "peer", member("pending", 0, 2, to="\0")),
        ("pending fetch", "short KEM key", member("prekeys", 0, 1, 0, to="AAAA")),
        ("pending rekey", "short digest", member("pending", 0, 3, to="AAAA")),
        ("pending rekey", "no secrets", member("pending", 0, 4, to=[])),
    ],
    "slots": [("head", "last generation", lambda seed: b"\xff" * 8 + seed[8:])],
    "agent-config": [("agent.toml", "long number", setting(b"period", LONG_NUMBER))],
    "agent-files": [
        ("authority", "algorithm", member("key", to=in_pem(UNKNOWN_ALGORITHM))),
        ("authority", "name", member("certificate", to=in_pem(BAD_NAME))),
        ("authority", "version", member("certificate", to=in_pem(UNKNOWN_VERSION))),
        ("consumer", "time", member("created_at", to="x")),
        ("tunnels", "key", member("tunnels", 0, "public_key", to="x")),
        ("tunnels", "interface", member("tunnels", 0, "interface", to=[])),
        ("tunnels", "time as text", member("tunnels", 0, "installed_at", to="x")),
        ("tunnels", "endless time", member("tunnels", 0, "installed_at", to=INFINITY)),
    ],
    "wg": [
        ("dump", "empty", whole(b"")),
        ("dump", "key", swap(b"(none)", b"x")),
        ("dump", "column", swap(b"\toff", b"")),
        ("dump", "number", swap(b"0xca6c", b"x")),
    ],
    "entropy-lines": [("hex", "form feed", whole(b"00\n\x0c\n"))],
    "bench-results": [
        ("compare", "cores", member("machine", "cores", to="x")),
        ("load", "long number", member("results", 0, "samples_ms", 0, to=10**400)),
    ],
}


@pytest.mark.parametrize("target", FINDINGS)
def test_a_past_finding_is_refused(target, subtests):
    with Lab() as lab:
        cases = targets.load(target)(lab)
        for name, fault, change in FINDINGS[target]:
            with subtests.test(f"{name}: {fault}"):
                assert not cases[name].accepts(change(cases[name].seeds[0]))


def test_a_key_that_openssl_cannot_load_is_refused():
    with Lab() as lab:
        assert not targets.load("entropy-containers")(lab)["private"].accepts(SHORT_ED448_KEY)
