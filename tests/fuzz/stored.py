"""Targets in the files of server and device, and in the answers of the KMS."""

import io
import json
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import astuple

from ska.common import addresses, documents
from ska.common.operator import authority_file
from ska.common.operator.authority import describe
from ska.common.pki import CertificateAuthority
from ska.common.settings import load
from ska.device.home import slots
from ska.device.home.folder import DEVICE, Home
from ska.device.home.migrations import FORMAT
from ska.device.home.values import to_json
from ska.protocol import labels, shares
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import digest, mac, seal, unseal
from ska.protocol.encoding import join, number, split
from ska.server import Server, backup, config, directory
from ska.server.admin import backup_file
from ska.server.store import libpq
from ska.server.vault import KeyLost, embedded, https, kinds, kmip, kms_config
from ska.server.vault.cosmian import CosmianVault
from ska.server.vault.kmip import enum, field, structure
from tests.fuzz.calls import conversation, seal_reply, settle
from tests.fuzz.lab import Case, Snapshot, StoreSnapshot, text

_DATABASE = "postgresql://ska:p%40ss@db.example.org:5432/ska?sslmode=require"
_KMS = b"""\
format = 1
url = "https://127.0.0.1:1"
ca = "ca.pem"
certificate = "client.pem"
key = "client.pem"
token_file = "token"
owner_certificate = "client.pem"
timeout = 5
"""


def server_config(lab):
    def read(data):
        lab.write(config.FILE, data)
        settings = config.load(lab.scratch)
        if settings.database:
            libpq.read_url(settings.database)
        # That file could be any on this machine, so it is left to a target of its own.
        if not settings.kms:
            directory.open_vault(lab.scratch, settings)

    def server_url(data):
        url = addresses.read_server_url(text(data))
        assert addresses.read_server_url(str(url)) == url
        assert str(url).isascii()

    cost = config.PROFILES["paper"]
    file = config.render(["https://[::1]:8443", "https://a.example"], cost, True, None, _DATABASE)
    bare = [line for line in file.splitlines() if " = " in line or line.endswith("]")]
    own = "\n".join(line.removeprefix("# ") for line in bare if "kms" not in line)
    return {
        "ska.toml": Case(read, [file.encode(), own.encode()]),
        "url": Case(lambda data: addresses.read_url(text(data)), [b"https://a.example:8443/"]),
        "server URL": Case(server_url, ["http://B\u00fccher.example.:80/a/../b%20".encode()]),
        "address": Case(lambda data: addresses.read_address(text(data)), [b"[::1]:8443"]),
        "database": Case(lambda data: libpq.read_url(text(data)), [_DATABASE.encode()]),
    }


def _kms_files(lab):
    authority = CertificateAuthority.create("KMS")
    lab.write("ca.pem", authority.certificate)
    lab.write("client.pem", authority.credential("ska").reveal())
    lab.write("token", b"token\n")
    return Snapshot(lab.scratch)


def kms_file(lab):
    snapshot = _kms_files(lab)
    settings = kms_config.load(lab.write("kms.toml", _KMS))

    def read(data):
        snapshot.restore({"kms.toml": data})
        path = lab.scratch / "kms.toml"
        named = load(path, kms_config.CosmianConfig)
        # Without a CA of its own the system's are read, which is slow.
        paths = [each for each in astuple(named) if isinstance(each, Path)]
        if named.ca and all(each.parent == lab.scratch for each in paths):
            kms_config.load(path)

    def credential(name, use, data):
        lab.write(name, data)
        try:
            use()
        finally:
            lab.write(name, snapshot.files[name])

    return {"kms.toml": Case(read, [_KMS])} | {
        name: Case(partial(credential, name, use), [snapshot.files[name]])
        for name, use in (("token", settings.token), ("client.pem", settings.user))
    }


def kmip_answers(lab):
    _kms_files(lab)
    keys = CosmianVault(kms_config.load(lab.write("kms.toml", _KMS)))
    secret, answers = bytes(32), []
    lab.patch(kmip.Client, "_post", lambda *_: answers[0])

    def read(use, data):
        answers[:] = [data]
        use()

    def done(*payload):
        return enum("ResultStatus", "Success"), structure("ResponsePayload", *payload)

    def public(material):
        return done(structure("PublicKey", structure("KeyBlock", structure("KeyValue", material))))

    data = field("Data", secret)
    gone = enum("ResultReason", "Item_Not_Found"), field("ResultMessage", "no such key")
    sealed = field("IVCounterNonce", bytes(12)), data, field("AuthenticatedEncryptionTag", secret)
    point = structure("KeyMaterial", field("QString", secret))
    uses = {
        "create": (partial(keys.create_wrap_key, kem.X25519), done(), public(point)),
        "unwrap": (partial(keys.unwrap, [("key", kem.X25519, secret)]), done(data), done(data)),
        "protect": (partial(keys.protect, Secret(secret)), done(), done(*sealed)),
        "release": (partial(keys.release, "key", bytes(60)), done(data)),
        "destroy": (partial(keys.destroy, "key"), done(), done(), gone),
    }
    cases = {}
    for name, (use, *items) in uses.items():
        message = structure("ResponseMessage", *(structure("BatchItem", *item) for item in items))
        cases[name] = Case(partial(read, use), [json.dumps(message).encode()])
    return cases


def transit_answers(lab):
    _kms_files(lab)
    file = b'kind = "transit"\nurl = "https://127.0.0.1:1"\nca = "ca.pem"\ntoken_file = "token"'
    keys, answers = kinds.open_vault(lab.scratch, lab.write("kms.toml", file)), []
    lab.patch(https.Client, "send", lambda *_: answers[0])

    def read(status, data):
        answers[:] = [(status, data)]
        handle, protected = keys.protect(Secret(bytes(32)))
        keys.release(handle, protected)
        keys.destroy(handle)

    def read_refusal(data):
        with suppress(KeyLost):
            read(400, data)

    good = {"data": {"plaintext": "A" * 43 + "=", "ciphertext": "vault:v1:AAAA"}}
    return {
        "answer": Case(partial(read, 200), [json.dumps(good).encode()]),
        "refusal": Case(read_refusal, [b'{"errors": ["encryption key not found"]}']),
    }


def vault_file(lab):
    path, made, items = lab.scratch / embedded.FILE, embedded.EmbeddedVault(lab.scratch), []
    made.create()
    for name in ("ML-KEM-768", kem.X25519):
        handle, public = made.create_wrap_key(name)
        wrapped = shares.wrap(shares.WrapKey(name, public), Secret(bytes(32)), b"", 0)
        items.append((handle, name, shares.vault_input(name, wrapped)))

    def read(data):
        path.write_bytes(data)
        keys = embedded.EmbeddedVault(lab.scratch)
        keys.unwrap(items)
        keys.destroy(keys.protect(Secret(bytes(32)))[0])

    return {embedded.FILE: Case(read, [path.read_bytes()])}


def backups(lab):
    lab.site.enrol("alice")
    server = lab.site.directory
    backup.write(lab.site.server, lab.scratch / "backup")
    file = (lab.scratch / "backup").read_bytes()
    magic = file[: file.index(b"\n") + 1]
    header, checksum, _, *pages = split(file.removeprefix(magic))
    deployment, header_key = server.deployment, backup_file.header_key(server.path)

    def read(data):
        reader = backup_file.Reader(
            io.BytesIO(data), "backup", deployment, header_key, server.vault
        )
        reader.verify()
        list(reader.devices())
        list(reader.events())
        return reader

    key = read(file).release_key()
    plain = [
        unseal(key, labels.BACKUP, page, join(checksum, number(at)))
        for at, page in enumerate(pages)
    ]

    def authentic(header, pages):
        checksum = digest(labels.BACKUP, header)
        sealed = (
            seal(key, labels.BACKUP, page, join(checksum, number(at)), os.urandom)
            for at, page in enumerate(pages)
        )
        read(magic + join(header, checksum, mac(header_key, checksum), *sealed))

    return {
        "file": Case(read, [file]),
        "header": Case(lambda data: authentic(data, plain), [header]),
        "pages": Case(lambda data: authentic(header, split(data)), [join(*plain)]),
    }


def _checked(name, data):
    """Put the right checksum on an input, so that it reaches the parser."""
    body = data[1:]
    return documents._heading(name, body) + body


def _unchecked(file):
    return b"{" + (found.body if (found := slots.newest(file)) else file)[documents._BODY_AT :]


def authority(lab):
    site, path = lab.site, lab.scratch / "authority"
    lab.patch(authority_file, "_COST", {"time_cost": 1, "memory_cost": 8, "parallelism": 1})
    site.server.authority.add(site.file())
    files = [site.server.authority.path.read_bytes()]
    files.append(Path(site.server.authority.protect("secret").file).read_bytes())
    store = StoreSnapshot(site)

    def read(data):
        store.restore()
        path.write_bytes(data)
        describe(path)
        with Server.open(site.path, authority=path, passphrase="secret") as server:
            server.authority.show()
            server.invite("alice", io.BytesIO())
            server.authority.adopt()

    return {
        "file": Case(read, files),
        "checked": Case(
            lambda data: read(_checked("", data.strip())), list(map(_unchecked, files))
        ),
    }


def homes(lab):
    acts, (alice, bob) = conversation(lab), lab.pair
    key_id = bob.session("alice").id
    home = Home(alice.home)
    settled, store = Snapshot(home.state), StoreSnapshot(lab.site)
    with home.files() as files:
        links = to_json(files.links("bob"))

    def read(name, data):
        lab.answer = lab.serve
        store.restore()
        settled.restore({name: _checked(name, data)})
        device = lab.open(home.path)
        json.dumps([device.status(), device.peers()], allow_nan=False)
        device.session("bob")
        device.collect("bob", key_id)
        device.rekey()
        device.session("bob")

    def resume(heard, data):
        """The call that a crash left pending gets its true reply."""
        chain, message = heard.state.chain, heard.state.pending.request
        lab.answer = partial(seal_reply, lab, chain, message, heard.reply)
        heard.home.restore({DEVICE: _checked(DEVICE, data)})
        settle(lab.open(home.path))

    names = DEVICE, "bob.links", "bob.pin"
    seeds = {name: _unchecked(settled.files[name]) for name in names}
    seeds["bob.links"] = _unchecked(FORMAT.encode("bob.links", links))
    unfinished = json.loads(seeds[DEVICE]) | {"changes": {"bob.links": links}}
    pending = {name: acts[name].heard[name] for name in ("offer", "fetch", "rekey", "sync")}
    cases = {name: Case(partial(read, name), [seed]) for name, seed in seeds.items()}
    cases["changes"] = Case(partial(read, DEVICE), [json.dumps(unfinished).encode()])
    return cases | {
        f"pending {name}": Case(partial(resume, heard), [_unchecked(heard.home.files[DEVICE])])
        for name, heard in pending.items()
    }
