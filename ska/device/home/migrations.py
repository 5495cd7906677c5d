"""The steps that bring a home's files up to date.

Each file names its own format and is migrated as it is read, so a home is whole whichever of its
files have been written again. A step spells its format out, and uses none of today's types.
"""

from base64 import b64decode, b64encode
from typing import Any

from ska.common.documents import Format, Json
from ska.errors import Malformed


def _from_1(name: str, data: Json) -> Json:
    if name == "journal":
        return {each: _from_1(each, change) for each, change in data.items()}
    if name.endswith(".pin"):
        return {"identity": data["identity"], "prekey": "", "revoked": ""}
    return _links_from_1(data) if name.endswith(".links") else _device_from_1(data)


def _links_from_1(data: Json) -> Json:
    def held(link: list[Any]) -> list[Any]:
        # Taken as fetched: the first sync says if it is not.
        return [*link, 0, True, 0, 0]

    outgoing = data["outgoing"]
    return {
        "outgoing": [] if outgoing is None else [held(outgoing)],
        "successor": [],
        "incoming": [held(link) for link in data["incoming"]],
        "installed": [[0, link[0]] for link in data["incoming"]],
        "bar": [0, data["horizon"]],
        "verdict": [],
        "judged_at": 0,
        "in_use": outgoing is not None,
        "lifetime": 0,
    }


def _device_from_1(data: Json) -> Json:
    _check_keys(data)
    never, pending, chain = ["", 0, 0, 0, 0], data["pending"], data["chain"]
    kept = "name", "terms", "fingerprint", "signature_keys", "link_lifetime"
    saved = "operation", "request", "peer", "context", "secrets"
    return {name: data[name] for name in kept} | {
        "routes": [[data["urls"][:64], b64encode(str.encode(data["ca"])).decode(), "", ""]],
        # `Files.migrate` fills this in, as it is of another file.
        "credential_check": "",
        "identity": "",
        "prekeys": [[0, data["kem_keys"], []]],
        "prekey_number": 0,
        "recovery": ["", "", ""],
        "chain": [] if chain is None else [chain],
        "keyed": ["", 0, 0, data["keyed_at"], data["keyed_at"]],
        "pending": [] if pending is None else [[*(pending[name] for name in saved), []]],
        "application": [],
        "contact": [never, never, never, never, "", [], ""],
        "agenda": [[], "", "", [], False, 0],
        "trust": ["", False, "", 0, 0, "", ""],
    }


def _check_keys(data: Json) -> None:
    """A checksum must not vouch for a key that was changed while the file had none."""
    from ska.protocol import identity
    from ska.protocol.scheme import Terms

    scheme = Terms.decode(b64decode(data["terms"])).scheme
    kems, signing = (list(map(b64decode, data[at])) for at in ("kem_keys", "signature_keys"))
    counted = (len(kems), len(signing)) == (len(scheme.kems), len(scheme.signatures))
    if not (counted and identity.is_whole(b64decode(data["fingerprint"]), kems + signing, scheme)):
        raise Malformed


FORMAT = Format({1: _from_1})
