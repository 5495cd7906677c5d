"""The parts of the specification that no vector or stored file shows, against the product."""

import base64
import re
from enum import StrEnum
from pathlib import Path
from types import UnionType
from typing import Annotated, Union, get_args, get_origin

import pytest
from argon2.low_level import Type, hash_secret_raw

import ska
from ska.common.operator import authority_file
from ska.protocol import admin, claims, operations
from ska.protocol.crypto.secret import Secret
from ska.protocol.reasons import Reason

from . import grammar, stored
from .notation import derive, split, unseal

PAGES = "admin", "sync", "protocol"
CHANGED = "[[text names of what changed…]]"
REQUESTS = {
    name: (arguments, last if admin.REQUESTS[name][1] is not admin.Changed else CHANGED)
    for name, arguments, last in grammar.table("admin", "Request")
}


def check(shape, kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        check(shape, arguments[0])
    elif origin in (tuple, list, Union, UnionType):
        assert shape.kind == ("…" if origin in (tuple, list) else "?"), shape.name
        check(shape.fields[0], arguments[0])
    elif kind in (bytes, Secret):
        # The product leaves some lists encoded.
        assert shape.kind in ("bytes", "record", "…"), shape.name
    elif kind is str or issubclass(kind, StrEnum):
        assert shape.kind in ("text", "bytes"), shape.name
    elif kind in (int, float, bool):
        assert shape.kind == {int: "u64", float: "f64", bool: "flag"}[kind], shape.name
    else:
        assert shape.kind == "record", shape.name
        for field, each in zip(shape.fields, kind.__annotations__.values(), strict=True):
            check(field, each)


@pytest.mark.parametrize("name", admin.REQUESTS)
def test_a_request_and_its_result_have_the_specified_fields(name):
    assert CHANGED in grammar.page("admin")
    for written, kind in zip(REQUESTS[name], admin.REQUESTS[name], strict=True):
        check(grammar.parse(written, *PAGES), kind)


@pytest.mark.parametrize(
    ("page", "written", "kind"),
    [
        ("admin", "arguments", operations.Administer),
        ("admin", "result", admin.Outcome),
        ("claims", "arguments", claims.Claims),
        ("claims", "result", claims.Claimed),
    ],
)
def test_a_call_that_has_no_vector_has_the_specified_fields(page, written, kind):
    words = grammar.definitions(page)[written]
    check(grammar.parse(re.sub("(held|sought|unsigned|contested)…", "claim…", words), page), kind)


def test_every_label_is_specified():
    text = "".join(file.read_text() for file in grammar.FOLDER.glob("*.md"))
    source = "".join(file.read_text() for file in Path(ska.__file__).parent.rglob("*.py"))
    used = re.findall(r'b"(ska/v\d [^"]+)"', source)
    assert used
    assert [label for label in used if f'"{label}"' not in text] == []


def test_every_reason_is_specified():
    rows = grammar.table("protocol", "Reason")
    assert {word for row in rows for word in row[0].split("`, `")} == {*Reason} - {Reason.OTHER}


def test_a_passphrase_protects_the_authoritys_key_as_specified(tmp_path):
    made = authority_file.found(tmp_path / "key", bytes(16))
    made.holding(made.unlock(None), "cafe\N{COMBINING ACUTE ACCENT}").create()
    read = stored.document("authority file", made.path.read_bytes().strip(), "", 1)
    key = hash_secret_raw("caf\xe9".encode(), read["salt"], 3, 64 * 1024, 4, 32, Type.ID, 0x13)
    assert unseal(key, "ska/v2 authority file", read["key"], b"") == made.seed.reveal()


def test_a_key_file_seals_a_key_into_its_handle_as_specified(deploy, keyfile):
    site = deploy("keyfile-sqlite")
    handle, _ = site.directory.vault.protect(Secret(b"k" * 32))
    kind, name, entry = handle.split(":")
    wrapped, sealed = split(base64.b64decode(entry))
    data_key = derive(base64.b64decode(keyfile.key.read_text()), "ska/v2 data key", name)
    assert (kind, wrapped) == ("key-file", b"")
    assert unseal(data_key, "ska/v2 vault entry", sealed, name.encode()) == b"k" * 32
