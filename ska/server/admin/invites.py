"""Making invites."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import BinaryIO

from ska.common import files
from ska.common.files import StrPath
from ska.errors import InputError, Unavailable
from ska.protocol import envelope, invite, labels, messages, names
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.protocol.envelope import Pass
from ska.protocol.invite import Invite
from ska.protocol.scheme import ID_BYTES, Terms
from ska.server.admin import keys
from ska.server.directory import Directory, open_authority
from ska.server.service.door import HALTED
from ska.server.store.devices import DeviceKeys
from ska.server.store.records import Records
from ska.server.store.rows import INVITED, DeviceRow

DEFAULT_GROUP = "default"
MAX_GROUPS = 256

Target = StrPath | BinaryIO


def create(
    directory: Directory,
    wanted: Mapping[str, Target],
    scheme_name: str | None,
    group_names: Iterable[str],
) -> list[tuple[str, int]]:
    """Write an invite for each name, all or none. Return each name with the expiry."""
    config, store = directory.config, directory.store
    scheme = config.scheme(scheme_name)
    groups = sorted({names.normalise(group, "group") for group in group_names}) or [DEFAULT_GROUP]
    if len(groups) > MAX_GROUPS:
        raise InputError(f"a device can be in {MAX_GROUPS} groups at most; name fewer")
    targets = _targets(wanted)
    now = directory.now()
    expires = now + config.invite_lifetime
    with store.reading() as records:
        for name in targets:
            _check_free(records, name, now)
    wrap_keys = keys.enable(directory, scheme)
    key_ids = tuple(key.id for key in wrap_keys)
    directory.unlock()
    authority = open_authority(directory.path)
    ca = authority.certificate
    made: list[tuple[Terms, Secret]] = []

    def record_all(records: Records) -> None:
        if records.decisions.meta(lock=True).halted:
            raise Unavailable(HALTED)
        if records.wrap_keys.current(scheme.wrap_kems) != wrap_keys:
            raise Unavailable("the wrap keys were rotated just now; run the command again")
        for terms, secret in made:
            _record(records, terms, secret, " ".join(groups), now, expires)

    # Files first: a crash then leaves a useless file, not a name taken by a lost invite. The lock
    # keeps another run from taking ours for such a file.
    with files.Locked(directory.path):
        try:
            for name, target in targets.items():
                device_id, secret = os.urandom(ID_BYTES), Secret(os.urandom(KEY_BYTES))
                terms = Terms(directory.deployment, device_id, name, scheme, config.cost, key_ids)
                credential = authority.credential(name)
                holder = Pass(device_id, 0, envelope.door_key(messages.invite_mac_key(secret)))
                sealed = holder.seal(directory.key(labels.PASS_KEY), os.urandom)
                text = Invite(
                    terms, wrap_keys, config.urls, ca, credential, expires, secret, sealed
                )
                _write(directory, target, text.encode())
                made.append((terms, secret))
            store.transact(record_all)
        except BaseException:
            for terms, _ in made:
                with suppress(OSError):
                    if isinstance(target := targets[terms.name], str | os.PathLike):
                        os.unlink(target)
            raise
    store.database.flush()
    return [(name, expires) for name in targets]


def _write(directory: Directory, target: Target, text: bytes) -> None:
    if not isinstance(target, str | os.PathLike):
        target.write(text)
        target.flush()
        return
    if os.path.isfile(target) and _was_never_recorded(directory, target):
        os.unlink(target)
    files.create(target, text)


def _was_never_recorded(directory: Directory, path: StrPath) -> bool:
    """Whether the file is just an invite of ours that a killed run left, which nobody can use."""
    try:
        with open(path, "rb") as file:
            text = file.read(invite.MAX_BYTES + 1)
        left = Invite.decode(text)
    except (OSError, InputError):
        return False
    if left.terms.deployment != directory.deployment or left.encode() != text:
        return False
    with directory.store.reading() as records:
        return records.devices.get(left.terms.device_id) is None


def _targets(wanted: Mapping[str, Target]) -> dict[str, Target]:
    targets: dict[str, Target] = {}
    for typed, target in wanted.items():
        name = names.normalise(typed)
        if name == names.SERVER:
            raise InputError(f"the name {name} stands for the key server; choose another")
        if name in targets:
            raise InputError(f"{name} is named twice, as case makes no difference; name it once")
        targets[name] = target
    paths = [os.path.abspath(at) for at in targets.values() if isinstance(at, str | os.PathLike)]
    if len(set(paths)) < len(paths):
        raise InputError("two invites would go to one file; give each its own")
    return targets


def _check_free(records: Records, name: str, now: int) -> DeviceRow | None:
    """Return the expired invite, if any, that still holds the name."""
    holder = records.devices.named(name)
    if holder and holder.status != INVITED:
        raise InputError(f"{name} is already enrolled; choose another name, or `ska revoke {name}`")
    if holder and holder.invite_expires > now:
        raise InputError(
            f"{name} has an open invite; use that, or `ska revoke {name}` to cancel it"
        )
    return holder


def _record(
    records: Records, terms: Terms, secret: Secret, groups: str, now: int, expires: int
) -> None:
    devices = records.devices
    if lapsed := _check_free(records, terms.name, now):
        devices.erase(lapsed)
    row = DeviceRow(terms.device_id, terms.name, INVITED, groups, terms.encode(), now, expires)
    if not devices.rows.add(
        devices.holding(row, DeviceKeys(secret, messages.invite_mac_key(secret)))
    ):
        raise InputError(f"{terms.name} was invited just now by someone else; choose another name")
    records.audit.add(now, "invited", terms.name, f"scheme {terms.scheme.name}, groups {groups}")
