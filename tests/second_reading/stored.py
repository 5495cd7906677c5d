"""formats.md. Every list is read by the page's own definition of it."""

import base64
import hashlib
import json
import sqlite3
import struct
from contextlib import closing

from . import grammar, links
from .notation import check_tag, combine, derive, digest, join, mac, need, split, u64, unseal

PAGES = "formats", "protocol", "trust"


def shape(written):
    return grammar.parse(written, *PAGES)


def decode(written, data):
    return grammar.decode(shape(written), data)


def document(written, data, name, number):
    opening, body = data.split(b", ", 1)
    check = hashlib.sha256(name.encode() + b"\0" + body).hexdigest()[:32]
    need(opening == b'{"check": "%s"' % check.encode())
    members = json.loads(b"{" + body)
    need(members.pop("format") == number)
    need(members.keys() == {field.name for field in shape(written).fields})
    return {at.name: grammar.from_json(at, members[at.name]) for at in shape(written).fields}


def columns():
    """For each table, its columns as (type, name, may be null)."""
    return {
        table: [
            (field.kind, field.name.rstrip("?"), field.name.endswith("?"))
            for field in grammar.parse(f"[{written}]").fields
        ]
        for table, written, _ in grammar.table("formats", "Table")
    }


def message_pack(value):
    def shortest(number, *forms):
        first, size = next(form for form in forms if number < 256 ** form[1])
        return bytes([first]) + number.to_bytes(size)

    match value:
        case None:
            return b"\xc0"
        case int() if value < 128:
            return bytes([value])
        case int():
            return shortest(value, (0xCC, 1), (0xCD, 2), (0xCE, 4), (0xCF, 8))
        case bytes():
            return shortest(len(value), (0xC4, 1), (0xC5, 2), (0xC6, 4)) + value
        case str() if len(data := value.encode()) < 32:
            return bytes([0xA0 + len(data)]) + data
        case str():
            return shortest(len(data), (0xD9, 1), (0xDA, 2), (0xDB, 4)) + data
    head = bytes([0x90 + len(value)]) if len(value) < 16 else shortest(len(value), (0xDC, 2))
    return head + b"".join(map(message_pack, value))


class Directory:
    """A server's directory, with the embedded vault and SQLite."""

    def __init__(self, path):
        self.path = path
        self.note = document("store.key", (path / "store.key").read_bytes(), "store.key", 1)
        handle, protected, tag = decode("pointer", self.note["pointer"]).values()
        check_tag(tag, mac(self.check_key("keystone"), handle, protected))
        self.keystone = self.release(handle)

    def check_key(self, use):
        return combine("ska/v1 backup", use, b"".join((self.path / "ca.key").read_bytes().split()))

    def release(self, handle):
        vault = json.loads((self.path / "vault.json").read_text())
        entry = base64.b64decode(vault["keys"][handle])
        need(vault["format"] == 2)
        check_tag(entry[-32:], digest("ska/v2 vault entry", handle, entry[:-32]))
        return entry[:-32]

    def query(self, sql):
        uri = f"{(self.path / 'store/store.sqlite').as_uri()}?immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            return connection.execute(sql).fetchall()

    def rows(self, table):
        """Each with its tag checked."""
        names = [name for _, name, _ in columns()[table]]
        untagged = ("id", "hour", "times") if table == "audit" else ()
        for *values, tag in self.query(f"SELECT {', '.join(names)}, tag FROM {table}"):
            row = dict(zip(names, values, strict=True))
            packed = message_pack([row[name] for name in names if name not in untagged])
            check_tag(tag, mac(derive(self.keystone, "ska/v2 row key"), table, packed))
            yield row

    def secrets(self, table, row):
        [key] = (at for at in self.rows("storage_keys") if at["generation"] == row["generation"])
        [written] = (at[1] for at in grammar.table("formats", "Secrets in") if at[0] == table)
        bound = join(1, *(row[field.name] for field in grammar.parse(f"[{written}]").fields))
        return split(unseal(self.release(key["handle"]), "ska/v1 record", row["secrets"], bound))

    def backup(self, data):
        """The summary, and the rows of each kind."""
        need(data.startswith(b"SKA backup\n"))
        heading, checksum, tag, *sealed = split(data[11:])
        check_tag(checksum, digest("ska/v1 backup", heading))
        check_tag(tag, mac(self.check_key("header"), checksum))
        number, values = split(heading, u64, _values)
        summary = dict(zip((at.name for at in shape("summary").fields), values, strict=True))
        key, rows = self.release(summary["handle"]), {}
        *pages, end = (
            split(unseal(key, "ska/v1 backup", each, join(checksum, at)))
            for at, each in enumerate(sealed)
        )
        need((number, end) == (2, [b"end"]))
        for kind, names, *page in pages:
            named = (dict(zip(_values(names), _values(row), strict=True)) for row in page)
            rows.setdefault(kind.decode(), []).extend(named)
        return summary, rows


def _values(data):
    readers = {b"i": u64, b"t": bytes.decode, b"b": bytes, b"": lambda _: None}
    return [readers[field[:1]](field[1:]) for field in split(data)]


def session_key(nodes, key_id):
    """The key, or None if its leaf is taken."""
    _, leaf, size = links.read_key_id(key_id)
    for at in range(0, len(nodes), 36):
        first, height = int.from_bytes(nodes[at : at + 3]), nodes[at + 3]
        if first <= leaf < first + 2**height:
            return links.session_key(
                nodes[at + 4 : at + 36], height, leaf, key_id.bytes[:12], size
            )[0]
    return None


def slotted(data):
    """The body and the tip of a file that is at rest."""
    head, slots = data[:4096], data[8192:]
    _, slot, room, length, tip_length = struct.unpack_from(">QBIIH", head, 16)
    fields, body = head[16 : 35 + tip_length], slots[slot * room :][:length]
    check = hashlib.sha256(hashlib.sha256(body).digest() + fields).digest()[:16]
    need(data[:8192] == 2 * (check + fields).ljust(4096, b"\0") and len(check + fields) <= 512)
    need(slots == (bytes(slot * room) + body).ljust(2 * room, b"\0"))
    return body, fields[19:]


def home_file(path):
    written = {".links": "NAME.links", ".pin": "NAME.pin", ".consumer": "HASH.NAME.consumer"}
    body, tip = path.read_bytes(), b""
    if path.suffix == ".links" or path.name == "device.json":
        body, tip = slotted(body)
    members = document(written.get(path.suffix, path.name), body, path.name, 2)
    if tip:
        *places, length = struct.unpack_from(">IIH", tip)
        ends = members["outgoing"], members["incoming"] and members["incoming"][-1]
        for link, at, run in zip(
            ends, places, (tip[10:][:length], tip[10 + length :]), strict=True
        ):
            if run:
                link["nodes"] = link["nodes"][:at] + run + link["nodes"][at:]
    return members
