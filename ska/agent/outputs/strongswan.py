"""The post-quantum preshared key (PPK, RFC 8784) of one strongSwan connection.

A PPK enters only an IKE SA's authentication, and the daemon does not say which one an SA used. So
the connection keeps one PPK id, under which the daemon holds one value, and any SA authenticated
after a load has that value. A plain rekey also makes a new IKE SA, but passes its children on. So
an SA is *proved* only if it shares nothing with one that existed at the load, or an heir of one.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import vici
from vici.exception import CommandException, DeserializationException, SessionException

from ska.agent.links import uptime
from ska.agent.outputs.output import ONLY, Key, Output, Slot, Survey
from ska.agent.outputs.settings import StrongSwan
from ska.errors import ConfigError, Unavailable
from ska.protocol.crypto.secret import KEY_BYTES

_SECONDS = 5
# The end that installs first cannot know when the other has, so it only steps in for it.
_DEFER_SECONDS = 3
_RETRY_SECONDS = 6


class _Absent(Unavailable):
    """The daemon does not run, so it holds no key and no SA."""


class _Sa(NamedTuple):
    id: int
    established: bool
    ppk: bool
    host: str
    children: frozenset[int]

    @property
    def lineage(self) -> set[tuple[str, int]]:
        return {("ike", self.id), *(("child", each) for each in self.children)}


class StrongSwanOutput(Output[StrongSwan]):
    def __init__(self, settings: StrongSwan) -> None:
        super().__init__(settings)
        self._handle = f"ska-{settings.name}"
        self._key: Key | None = None
        self._ppk_id = ""
        self._old: set[tuple[str, int]] = set()
        self._old_since: dict[int, float] = {}
        """By SA, the load that outdated it. Later ones must not put its end off."""
        self._act_at = self._loaded_at = 0.0
        self._unproved_since: float | None = None

    def check(self) -> None:
        # A daemon that is away, or has yet to load the connection, is waited for.
        with suppress(Unavailable), self._session() as daemon:
            self._connection(daemon)

    def survey(self) -> Survey:
        with self._session() as daemon:
            try:
                connection = self._connection(daemon)
            except ConfigError, Unavailable:
                self._close(daemon)
                raise
            # `swanctl --load-creds` unloads it, and so does a restart.
            loaded = self._handle.encode() in daemon.get_shared()["keys"]
            if not loaded or self._ppk_id != connection["ppk_id"].decode():
                self._key, self._ppk_id = None, connection["ppk_id"].decode()
            sas = self._sas(daemon)
            proved, problem = self._advance(daemon, connection, sas)
        hosts = [sa.host for sa in sas if sa.established] + _remotes(connection)
        held = self._key.secret if self._key else None
        return Survey({ONLY: Slot(held, proved, next(iter(hosts), None), problem)}, self._ppk_id)

    def install(self, keys: Mapping[bytes, Key]) -> None:
        key, self._key = keys[ONLY], None
        with self._session() as daemon:
            self._load(daemon, self._ppk_id, key.secret.reveal())
            sas = self._sas(daemon)
            self._old = {each for sa in sas for each in sa.lineage}
            self._key, self._loaded_at = key, uptime()
            if key.last or self._unproved_since is None:
                self._act_at = self._loaded_at + (0 if key.last else _DEFER_SECONDS)
            self._advance(daemon, self._connection(daemon), sas)

    def close(self) -> None:
        with suppress(_Absent), self._session() as daemon:
            self._close(daemon)

    def _close(self, daemon: Any) -> None:
        """The latest PPK under an id wins, so a random one also hides any of swanctl.conf's."""
        self._key = None
        try:
            self._load(daemon, self._connection(daemon)["ppk_id"].decode(), os.urandom(KEY_BYTES))
        except ConfigError, Unavailable:
            daemon.unload_shared({"id": self._handle})
        _end(daemon, self._sas(daemon))

    def _load(self, daemon: Any, ppk_id: str, key: bytes) -> None:
        daemon.load_shared({"id": self._handle, "type": "PPK", "data": key, "owners": [ppk_id]})

    def _advance(self, daemon: Any, connection: Any, sas: list[_Sa]) -> tuple[bool, str]:
        """Work towards a proved SA and no other. Return whether there is one, and any fault."""
        if not self._key:
            self._old = {each for sa in sas for each in sa.lineage}
            return False, ""
        if not self._key.id:
            self._unproved_since = None
            _end(daemon, sas)
            return False, ""
        now, timing = uptime(), self.settings.timing
        old = [sa for sa in sas if sa.lineage & self._old]
        self._old = {each for sa in old for each in sa.lineage}
        self._old_since = {sa.id: self._old_since.get(sa.id, self._loaded_at) for sa in old}
        working = [sa for sa in sas if sa.established]
        _end(daemon, [sa for sa in working if not sa.ppk])
        if any(sa.ppk and sa.children and sa not in old for sa in working):
            self._unproved_since = None
            _end(daemon, [sa for sa in old if now > self._old_since[sa.id] + _DEFER_SECONDS])
            return True, ""
        self._unproved_since = since = self._unproved_since or now
        if now > since + timing.max_age - timing.period:
            # A reauthentication that fails leaves the old SA passing traffic.
            _end(daemon, [sa for sa in working if sa in old])
        if now >= self._act_at and (len(working) == len(sas) or now > since + _RETRY_SECONDS):
            self._act_at = now + _RETRY_SECONDS
            self._authenticate(daemon, connection, sas)
        if now < since + 2 * _RETRY_SECONDS:
            return False, ""
        return (
            False,
            f"no SA of {self.settings.name} has come up with the new PPK; see charon's log",
        )

    def _authenticate(self, daemon: Any, connection: Any, sas: list[_Sa]) -> None:
        with suppress(CommandException):
            if working := [sa.id for sa in sas if sa.established and sa.children]:
                daemon.rekey({"ike-id": max(working), "reauth": "yes"})
            elif all(sa.established for sa in sas) and (
                sas or connection["remote_addrs"] != [b"%any"]
            ):
                for child in connection["children"]:
                    list(
                        daemon.initiate({"ike": self.settings.name, "child": child, "timeout": -1})
                    )

    def _connection(self, daemon: Any) -> Any:
        name = self.settings.name
        loaded = {key: value for each in daemon.list_conns() for key, value in each.items()}
        if not (found := loaded.pop(name, None)):
            raise Unavailable(f"strongSwan has no connection {name}; run `swanctl --load-conns`")
        ppk_id = found.get("ppk_id", b"*")
        needed = {
            "version = 2": found["version"] == b"IKEv2",
            "ppk_required = yes": found.get("ppk_required") == b"yes",
            "a ppk_id with no wildcard": b"*" not in ppk_id and ppk_id != b"%any",
        }
        if lacking := [setting for setting, has in needed.items() if not has]:
            raise ConfigError(
                f"the connection {name} could come up without SKA's PPK; "
                f"give it {' and '.join(lacking)} in swanctl.conf"
            )
        if any(other.get("ppk_id") == ppk_id for other in loaded.values()):
            raise ConfigError(f"another connection has the ppk_id of {name}; give each its own")
        return found

    def _sas(self, daemon: Any) -> list[_Sa]:
        listed = daemon.list_sas({"ike": self.settings.name, "noblock": "no"})
        return [
            _Sa(
                int(sa["uniqueid"]),
                sa["state"] == b"ESTABLISHED",
                sa.get("ppk") == b"yes",
                sa["remote-host"].decode(),
                frozenset(int(child["uniqueid"]) for child in sa["child-sas"].values()),
            )
            for each in listed
            for sa in each.values()
        ]

    @contextmanager
    def _session(self) -> Iterator[Any]:
        path = self.settings.socket
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_SECONDS)
                connection.connect(path)
                yield vici.Session(connection)
        except FileNotFoundError, ConnectionRefusedError:
            self._key = None
            raise _Absent(f"strongSwan is not at {path}; start it, or correct socket") from None
        except PermissionError:
            raise ConfigError(f"no permission to use {path}; run the agent as root") from None
        except (OSError, SessionException, DeserializationException, CommandException) as error:
            raise Unavailable(f"strongSwan at {path} failed: {error}; see its log") from None


def _end(daemon: Any, sas: list[_Sa]) -> None:
    """The peer is told, but not waited for."""
    for sa in sas:
        with suppress(CommandException):
            list(daemon.terminate({"ike-id": sa.id, "force": "yes", "timeout": -1}))


def _remotes(connection: Any) -> list[str]:
    found = []
    for address in connection["remote_addrs"]:
        with suppress(ValueError):
            found.append(str(ipaddress.ip_address(address.decode())))
    return found
