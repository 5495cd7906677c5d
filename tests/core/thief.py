"""What can be made of stolen files."""

import base64
import re
from contextlib import suppress
from pathlib import Path

from ska.errors import KeyUnavailable
from ska.protocol import keyid, tree
from ska.protocol.crypto.secret import Secret
from tests.core.support import contents


def haul(directory):
    """Every file, everything in one that is base64, and the tips."""
    blobs = list(contents(directory).values())
    for blob in blobs[:]:
        for text in re.findall(rb'"([A-Za-z0-9+/]{40,}=*)"', blob):
            blobs.append(base64.b64decode(text))
    # Where the heads of a file of links hold nodes, whether or not those heads are whole.
    for path in Path(directory).rglob("*"):
        if path.suffix == ".links" or path.name == ".draft":
            blobs += (path.read_bytes()[at:][: 12 * tree.NODE_BYTES] for at in (45, 4096 + 45))
    return blobs


def candidates(blobs):
    """Every 32 bytes that a key of the home could be."""
    short = (blob for blob in blobs if len(blob) % tree.NODE_BYTES == 0 or len(blob) <= 64)
    return {
        Secret(blob[at : at + 32]).reveal() for blob in short for at in range(0, len(blob) - 31, 4)
    }


def yields(secrets, key):
    """Whether any secret is the key, or a node of any height above its leaf."""
    key_id = keyid.parse(key.id)
    for secret in secrets:
        for height in range(tree.HEIGHT + 1):
            place = ((key_id.leaf >> height << height) << 8 | height).to_bytes(4)
            with suppress(KeyUnavailable):
                tree.Link(0, 0, 0, Secret(place + secret)).collect("", [key_id])
                return True
    return key.reveal() in secrets
