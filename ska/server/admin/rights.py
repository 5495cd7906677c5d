"""What each role may ask."""

from typing import NamedTuple

from ska.errors import Refused
from ska.protocol import admin
from ska.protocol.admin import Role
from ska.protocol.reasons import Reason
from ska.server.store.rows import DeviceRow

_READ = "read the fleet's records", (Role.VIEWER, Role.ADMIN)
_INVITE = "invite", (Role.INVITER, Role.ADMIN)
_AUTHORITY = "act for the authority", (Role.ADMIN,)
_GROUPS = "change groups", (Role.ADMIN,)
_RIGHTS: dict[type, tuple[str, tuple[Role, ...]]] = {
    admin.Prepare: _INVITE,
    admin.Record: _INVITE,
    admin.RevokeToken: ("revoke tokens", _INVITE[1]),
    admin.ListTokens: ("list tokens", (Role.VIEWER, *_INVITE[1])),
    admin.Revoke: ("revoke", (Role.ADMIN,)),
    admin.Confirm: ("confirm", (Role.ADMIN,)),
    admin.SetMembers: _GROUPS,
    admin.SetRule: _GROUPS,
    admin.SetLifetime: _GROUPS,
    admin.PutCharter: _AUTHORITY,
    admin.PutWarrants: _AUTHORITY,
    admin.ListUnsigned: _AUTHORITY,
    admin.ListWarrants: _AUTHORITY,
    admin.ListDevices: _READ,
    admin.ListGroups: _READ,
    admin.ListReports: _READ,
    admin.ListEvents: _READ,
    admin.Survey: _READ,
}
_OF_THE_WHOLE_FLEET = admin.SetRule, admin.SetLifetime, admin.PutCharter, admin.PutWarrants


class Actor(NamedTuple):
    """Who asks. With no row, it is whoever can open the server's directory, who may do anything."""

    row: DeviceRow | None = None

    @property
    def role(self) -> Role:
        return Role(self.row.role) if self.row else Role.ADMIN

    @property
    def prefix(self) -> str:
        return self.row.prefix if self.row else ""

    def check(self, request: object) -> None:
        right, roles = _RIGHTS[type(request)]
        if self.role not in roles:
            raise self.lacks(right, f"that takes the role {' or '.join(roles)}")
        if isinstance(request, _OF_THE_WHOLE_FLEET):
            self.check_unlimited(right)

    def check_unlimited(self, right: str) -> None:
        if self.role is not Role.ADMIN or self.prefix:
            raise self.lacks(right, "that takes an admin with no prefix")

    def check_name(self, name: str) -> None:
        if not name.startswith(self.prefix):
            raise self.lacks(f"act on {name}", f"its names start with {self.prefix}")

    def check_target(self, target: DeviceRow) -> None:
        self.check_name(target.name)
        if target.role != Role.DEVICE and not target.prefix.startswith(self.prefix):
            raise self.lacks(f"act on {target.name}", "that device's role reaches further")

    def check_groups(self, groups: frozenset[str]) -> None:
        if self.row and self.role is Role.INVITER and (others := groups - self.row.groups):
            own = ", ".join(sorted(self.row.groups)) or "none"
            raise self.lacks(f"give the group {min(others)}", f"its groups are {own}")

    def lacks(self, right: str, why: str) -> Refused:
        who = self.row.name if self.row else "this operator"
        return Refused(
            Reason.FORBIDDEN,
            f"{who} has the role {self.role}, and lacks the right to {right}; {why}",
        )
