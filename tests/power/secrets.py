"""The secrets that a device has used up, and a search for them in its files."""

import shutil
from base64 import b64encode
from collections import defaultdict

from ska.device.home.folder import Home
from ska.protocol import keyid, labels, tree
from ska.protocol.crypto.symmetric import expand
from ska.protocol.encoding import join
from tests.power.disk import write_tree
from tests.power.site import DEVICES


def add_erased(marks, scratch):
    """Fill in that promise for the marks of one story, from copies of the homes.

    The guest cannot, as reading a home may finish a write, and so hide a missing sync.
    """
    links, held, erased = {}, defaultdict(set), defaultdict(set)
    for mark in marks:
        promises = mark.promises
        for name in promises.active & set(DEVICES) if mark.is_done else ():
            keys, nodes = _read(mark.live[name], name, scratch / name)
            links = nodes | links
            erased[name] |= held[name] - keys
            held[name] = keys
            files = [data for _, data in mark.live[name] if data]
            live = keys | {each[0][4:] for each in nodes.values()}
            assert all(found([each], files) for each in live), "the search misses a live secret"
        for key_id, (issuer, collector, key) in (promises.owed | promises.collected).items():
            at = keyid.parse(key_id)
            used = {key, *_path(links.get(at.link, ()), at.leaf)}
            erased[issuer] |= used
            erased[collector] |= used if key_id in promises.collected else set()
        promises.erased = {name: frozenset(erased[name]) for name in DEVICES}


def _read(files, name, folder):
    """Return a home's chain key and prekeys, and the nodes of each of its links."""
    write_tree(files, folder)
    with Home(folder / name).files() as home:
        state, pairs = home.state(), list(map(home.links, home.linked()))
    shutil.rmtree(folder)
    keys = state.chain.key, *(key for each in state.prekeys for key in each.keys)
    links = (each for pair in pairs for each in (pair.outgoing, pair.successor, *pair.incoming))
    packed, size = {each.id: each.nodes.reveal() for each in links if each}, tree.NODE_BYTES
    return {key.reveal() for key in keys}, {
        link: [nodes[at : at + size] for at in range(0, len(nodes), size)]
        for link, nodes in packed.items()
    }


def _path(nodes, leaf):
    """Return each secret of the tree, from one of `nodes` down, that yields the leaf."""
    for node in nodes:
        if not (leaf ^ int.from_bytes(node[:3])) >> node[3]:
            path = [node[4:]]
            for height in reversed(range(node[3])):
                children = expand(path[-1], join(labels.CHILDREN), 64)
                path.append(children[32:] if leaf >> height & 1 else children[:32])
            return path
    return []


def found(secrets, files):
    """Whether a file holds one as bytes, in hexadecimal, or at any place within base64."""
    everything = b"".join(files).replace(bytes(64), b"")
    return any(form in everything for secret in secrets for form in _forms(secret))


def _forms(secret):
    return secret, secret.hex().encode(), *(b64encode(secret[at : at + 30]) for at in range(3))
