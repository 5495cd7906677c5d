"""`ska authority`: making, protecting and replacing the key that says who is who."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ska.common import files
from ska.common.operator import authority_file
from ska.common.operator.authority_file import AuthorityFile
from ska.common.operator.desk import Desk
from ska.errors import ConfigError, InputError, ProtocolError
from ska.protocol import admin, keyid, labels, names, trust
from ska.protocol.structures import pack
from ska.protocol.trust import Charter, Key, Power, Warrant


class AuthorityInfo(NamedTuple):
    fingerprint: str
    """It stays when keys are added or replaced."""
    keys: int
    file: str | None
    protected: bool | None


class Signed(NamedTuple):
    name: str
    fingerprint: str


class Authority:
    """`passphrase` opens a protected key. Without it, $SKA_PASSPHRASE or the terminal is asked."""

    def __init__(self, desk: Desk, path: files.StrPath | None, passphrase: str | None) -> None:
        self.passphrase = passphrase
        self._desk, self._given = desk, path
        self._unlocked: tuple[AuthorityFile, Key] | None = None

    @property
    def path(self) -> Path:
        return authority_file.locate(self._given, self._desk.deployment)

    def show(self) -> AuthorityInfo:
        if not (charters := self._published()):
            raise ConfigError("this key server has no authority yet; run `ska authority adopt`")
        if not self.path.exists():
            charter = trust.follow(
                trust.first_charter(self._desk.deployment, charters[0]), charters
            )
            return AuthorityInfo(charter.origin.hex(), len(charter.keys), None, None)
        file = authority_file.load(self.path, self._desk.deployment)
        charter = self._follow(file, charters)
        return AuthorityInfo(
            charter.origin.hex(), len(charter.keys), str(self.path), bool(file.salt)
        )

    def adopt(self) -> list[Signed]:
        """Make the authority, and sign each device on the server's word. Return those signed.

        If there is one already it signs no device, or a lying server could have any name signed.
        """
        if self._published() or self.path.exists():
            return self.sign({})
        check_outside(self.path, self._desk.server_directory)
        authority_file.found(self.path, self._desk.deployment).create()
        return self.sign(dict(self.unsigned()))

    def unsigned(self) -> list[Signed]:
        """List the devices that have no card, with the fingerprints that the server claims."""
        found, after = [], b""
        while True:
            page = self._desk.ask(admin.ListUnsigned(after), admin.UnsignedPage)
            found += [Signed(each.name, each.fingerprint.hex()) for each in page.devices]
            if not (after := page.last):
                return sorted(found)

    def sign(self, fingerprints: Mapping[str, str]) -> list[Signed]:
        """Give each named device a card for that fingerprint. Return those that had none.

        This also gives a restored store what it lacks of the authority.
        """
        wanted = {
            Signed(names.normalise(name), keyid.read_hex(fingerprint).hex())
            for name, fingerprint in fingerprints.items()
        }
        file, key = self._current()
        self._sign_again(file, key, file.charter.keys)
        lacking = sorted(wanted.intersection(self.unsigned())) if wanted else []
        for each in sorted(wanted.difference(lacking)):
            listed = self._desk.ask(admin.ListDevices("", 1, each.name, "", ""), admin.DevicePage)
            if each not in [(device.name, device.fingerprint) for device in listed.devices]:
                raise InputError(
                    f"the key server has no device {each.name} with that fingerprint, so none was "
                    "signed; copy it from `ska status` there, and if it is right the server may "
                    "be lying"
                )
        deployment = self._desk.deployment
        self._put(
            [Warrant(deployment, Power.DEVICE, name, bytes.fromhex(at)) for name, at in lacking],
            key,
        )
        return lacking

    def add(self, path: files.StrPath) -> AuthorityInfo:
        """Make a second key, with the same powers and passphrase, to keep in another place."""
        self._add(Path(path).absolute())
        return self.show()._replace(file=str(Path(path).absolute()))

    def replace(self) -> AuthorityInfo:
        """Put a new key in the file, and retire all others. If it is cut short, run it again."""
        path = self.path.resolve()
        following = path.with_name(f"{path.name}.next")
        if following.exists() and self._is_in_force(following):
            successor = Authority(self._desk, following, self.passphrase)
        else:
            successor = self._add(following)
        file, key = successor._current()
        is_alone = file.charter.keys == (key.public,)
        retiring = trust.unverified_charter(file.charters[-2 if is_alone else -1]).keys
        successor._take_over(retiring)
        if not is_alone:
            successor._publish(file, key, [key.public])
            # An invite may have come in between.
            successor._take_over(retiring)
        os.replace(following, path)
        files.sync_directory(path.parent)
        self._unlocked = None
        return self.show()

    def protect(self, passphrase: str | None) -> AuthorityInfo:
        """Put the key under a passphrase; None takes it off."""
        info = protect(self.path, self.passphrase, passphrase)
        self.passphrase, self._unlocked = passphrase, None
        return info

    def signer(self, later: Sequence[bytes]) -> tuple[Charter, Key]:
        """Return the key, and the charter as the server's `later` ones leave it."""
        file, key = self._unlock()
        if key.public not in (charter := self._follow(file, later)).keys:
            raise ConfigError(f"the key in {self.path} has been replaced; use its successor")
        return charter, key

    def _unlock(self) -> tuple[AuthorityFile, Key]:
        if not self._unlocked:
            file = authority_file.load(self.path, self._desk.deployment)
            if file.salt and not self.passphrase:
                self.passphrase = authority_file.ask_passphrase(f"Passphrase of {self.path}: ")
            self._unlocked = file, file.unlock(self.passphrase)
        return self._unlocked

    def _published(self) -> tuple[bytes, ...]:
        return self._desk.ask(admin.Survey(), admin.Standing).charters

    def _follow(self, file: AuthorityFile, later: Sequence[bytes]) -> Charter:
        if later and trust.unverified_charter(later[0]).origin != file.charter.origin:
            raise ConfigError(f"{file.path} is not the key server's authority; check --authority")
        return trust.follow(file.charter, later)

    def _current(self) -> tuple[AuthorityFile, Key]:
        """Bring file and server to the same charters."""
        (file, key), published = self._unlock(), self._published()
        self.signer(published)
        for signed in file.charters[len(published) :]:
            self._desk.ask(admin.PutCharter(signed), admin.Changed)
        if later := published[len(file.charters) :]:
            charter = file.charter
            for signed in later:
                # `follow` passes over one with an old number, which must not get into the file.
                before, charter = charter, trust.follow(charter, [signed])
                if charter == before:
                    raise ProtocolError(
                        "the key server shows a charter that the authority has not signed, so it "
                        "may be lying; nothing was signed, and its operator should be told"
                    )
            (file := file._replace(charters=file.charters + later)).save()
            self._unlocked = file, key
        return file, key

    def _is_in_force(self, path: Path) -> bool:
        file = authority_file.load(path, self._desk.deployment)
        self._unlock()
        return file.unlock(self.passphrase).public in self._follow(file, self._published()).keys

    def _add(self, path: Path) -> Authority:
        check_outside(path, self._desk.server_directory)
        file, key = self._current()
        if len(file.charter.keys) >= trust.MAX_KEYS - (path.suffix != ".next"):
            raise InputError(
                "the authority has as many keys as it may; run `ska authority replace`"
            )
        new = authority_file.new_key()
        charter = key.sign(
            labels.CHARTER, pack(file.charter.successor([*file.charter.keys, new.public]))
        )
        # The file first, so that no key is published and then lost.
        added = file._replace(path=path, charters=(*file.charters, charter))
        added.holding(new, self.passphrase if file.salt else None).create()
        authority = Authority(self._desk, path, self.passphrase)
        authority._current()
        self._current()
        return authority

    def _publish(self, file: AuthorityFile, key: Key, keys: Sequence[bytes]) -> None:
        signed = key.sign(labels.CHARTER, pack(file.charter.successor(keys)))
        self._desk.ask(admin.PutCharter(signed), admin.Changed)
        self._current()

    def _take_over(self, retiring: Sequence[bytes]) -> None:
        """Sign what these keys have signed by now. Whatever they sign later may be a thief's."""
        file, key = self._unlock()
        found = (each for page in self._unsigned_by([key.public]) for each in page)
        ids = {trust.unverified_warrant(each).id for each in found if _is_by(retiring, each)}
        (file := file._replace(taken_over=file.taken_over | ids)).save()
        self._unlocked = file, key
        self._sign_again(file, key, [key.public])

    def _sign_again(self, file: AuthorityFile, key: Key, staying: Sequence[bytes]) -> None:
        """Sign what this authority stands for, and the server has under none of these keys."""
        for page in self._unsigned_by(staying):
            warrants = [
                warrant
                for signed in page
                if (warrant := trust.unverified_warrant(signed)).id in file.taken_over
                or _is_by(staying, signed)
            ]
            self._put(warrants, key)

    def _unsigned_by(self, keys: Sequence[bytes]) -> Iterator[tuple[bytes, ...]]:
        request = admin.ListWarrants(b"", tuple(map(trust.key_id, keys)))
        while (page := self._desk.ask(request, admin.Warrants)).last:
            yield page.signed
            request = request._replace(after=page.last)

    def _put(self, warrants: Sequence[Warrant], key: Key) -> None:
        for start in range(0, len(warrants), self._desk.batch):
            signed = (each.signed_by(key) for each in warrants[start : start + self._desk.batch])
            self._desk.ask(admin.PutWarrants(tuple(signed)), admin.Changed)


def _is_by(keys: Sequence[bytes], warrant: bytes) -> bool:
    with suppress(ProtocolError):
        return bool(trust.verify(keys, labels.WARRANT, warrant))
    return False


def protect(path: Path, old: str | None, new: str | None) -> AuthorityInfo:
    """This needs only the file."""
    file = authority_file.load(path)
    file.holding(file.unlock(old), new).save()
    return describe(path)


def describe(path: Path) -> AuthorityInfo:
    file = authority_file.load(path)
    return AuthorityInfo(
        file.charter.origin.hex(), len(file.charter.keys), str(path), bool(file.salt)
    )


def check_outside(path: Path, server_directory: Path | None) -> None:
    if server_directory and path.resolve().is_relative_to(server_directory.resolve()):
        raise ConfigError(
            f"{path} is inside the server's directory, where a thief of the server would find it; "
            "name another file with --authority"
        )
