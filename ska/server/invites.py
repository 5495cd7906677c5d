"""Making invites."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ska import files
from ska.errors import InputError
from ska.files import StrPath
from ska.protocol import messages, names
from ska.protocol.invite import Invite
from ska.protocol.scheme import ID_BYTES, Terms
from ska.protocol.secret import KEY_BYTES, Secret
from ska.server import directory, schema, wrap_keys
from ska.server.config import Config
from ska.server.store import DeviceKeys, DeviceRecord, Records, Store
from ska.server.vault import Vault

DEFAULT_GROUP = "default"
MAX_GROUPS = 256


def create(
    path: Path,
    config: Config,
    store: Store,
    vault: Vault,
    wanted: Mapping[str, StrPath],
    scheme_name: str | None,
    group_names: Iterable[str],
) -> list[tuple[str, int]]:
    """Write an invite for each name, all or none. Return each name with the expiry."""
    scheme = config.scheme(scheme_name)
    groups = frozenset(names.normalise(group, "group") for group in group_names)
    if len(groups) > MAX_GROUPS:
        raise InputError(f"a device can be in {MAX_GROUPS} groups at most; name fewer")
    targets = _targets(wanted)
    now = int(time.time())
    expires = now + config.invite_lifetime
    with store.reading() as records:
        for name in targets:
            _check_free(records, name, now)
    keys = wrap_keys.enable(store.database, vault, scheme)
    key_ids = tuple(key.id for key in keys)
    authority = directory.open_authority(path)
    ca = authority.certificate
    made: list[tuple[Terms, Secret]] = []
    try:
        # Files first: a crash then leaves a useless file, not a name taken by a lost invite.
        for name, target in targets.items():
            terms = Terms(
                store.deployment, os.urandom(ID_BYTES), name, scheme, config.cost, key_ids
            )
            secret, credential = Secret(os.urandom(KEY_BYTES)), authority.credential(name)
            files.create(
                target, Invite(terms, keys, config.urls, ca, credential, expires, secret).encode()
            )
            made.append((terms, secret))

        def record_all(records: Records) -> None:
            wrap_keys.hold(records.cursor, keys)
            for terms, secret in made:
                _record(records, terms, secret, groups or frozenset([DEFAULT_GROUP]), now, expires)

        store.transact(record_all)
    except BaseException:
        for terms, _ in made:
            with suppress(OSError):
                os.unlink(targets[terms.name])
        raise
    return [(name, expires) for name in targets]


def _targets(wanted: Mapping[str, StrPath]) -> dict[str, StrPath]:
    targets: dict[str, StrPath] = {}
    for typed, target in wanted.items():
        name = names.normalise(typed)
        if name == names.SERVER:
            raise InputError(f"the name {name} stands for the key server; choose another")
        if name in targets:
            raise InputError(f"{name} is named twice, as case makes no difference; name it once")
        targets[name] = target
    return targets


def _check_free(records: Records, name: str, now: int) -> DeviceRecord | None:
    """Return the expired invite, if any, that still holds the name."""
    holder = records.named(name)
    if holder and holder.status != schema.INVITED:
        raise InputError(f"{name} is already enrolled; choose another name, or `ska revoke {name}`")
    if holder and holder.invite_expires > now:
        raise InputError(
            f"{name} has an open invite; use that, or `ska revoke {name}` to cancel it"
        )
    return holder


def _record(
    records: Records, terms: Terms, secret: Secret, groups: frozenset[str], now: int, expires: int
) -> None:
    if lapsed := _check_free(records, terms.name, now):
        records.revoke(lapsed)
    keys = DeviceKeys(secret, messages.invite_mac_key(secret))
    if not records.add_invite(terms, groups, keys, now, expires):
        raise InputError(f"{terms.name} was invited just now by someone else; choose another name")
    detail = f"scheme {terms.scheme.name}, groups {' '.join(sorted(groups))}"
    records.audit(now, "invited", terms.name, detail)
