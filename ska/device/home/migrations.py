"""The steps that bring a home's files up to date.

Each file names its own format and is migrated as it is read, so a home is whole whichever of its
files have been written again.
"""

from ska.common.documents import Format, Json
from ska.device.home.values import to_bytes, to_secret
from ska.errors import Malformed


def _from_1(name: str, data: Json) -> Json:
    if name == "journal":
        return {each: _from_1(each, change) for each, change in data.items()}
    if name != "device.json":
        return data
    _check_keys(data)
    # `Files.migrate` fills in the check, as it is of another file.
    return data | {"credential_check": ""}


def _check_keys(data: Json) -> None:
    """A checksum must not vouch for a key that was changed while the file had none."""
    from ska.protocol import identity
    from ska.protocol.scheme import Terms

    scheme = Terms.decode(to_bytes(data["terms"])).scheme
    kems, signing = (tuple(map(to_secret, data[at])) for at in ("kem_keys", "signature_keys"))
    private = identity.PrivateIdentity(to_bytes(data["fingerprint"]), kems, signing)
    counted = (len(kems), len(signing)) == (len(scheme.kems), len(scheme.signatures))
    if not (counted and identity.is_whole(private, scheme)):
        raise Malformed


FORMAT = Format({1: _from_1})
