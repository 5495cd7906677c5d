"""Roles, groups and tokens, at the directory and from afar."""

import socket

import pytest

import ska
from ska import Admin
from ska.errors import InputError, Refused, SkaError, Unavailable
from ska.protocol import admin
from ska.protocol.reasons import Reason
from ska.protocol.sync import Output
from ska.server import backup, restore
from tests.fleet.support import DAY, HOUR, back_up, keep_up, roll_back_server, snapshot_server
from tests.harness import agree


@pytest.fixture(params=["sqlite, local", "sqlite, remote", "postgres, remote"])
def operator(request, deploy):
    database, way = request.param.split(", ")
    site = deploy(f"embedded-{database}")
    operator = site.server if way == "local" else site.admin(groups=["staff"])
    operator.site = site
    return operator


def records(site):
    """All that is stored, but for what any call changes in its caller's row."""
    columns = "name, status, group_names, role, uses"
    kept = {
        table: rows for table, rows in site.dump().items() if table not in ("devices", "notices")
    }
    return kept, site.query(f"SELECT {columns} FROM devices ORDER BY id")


ACTS = {
    "invite": (lambda op, site: op.invite("gw9", site.file(), groups=["vpn"]), "inviter admin"),
    "token": (
        lambda op, site: op.token("gw-", site.file(), uses=2, groups=["vpn"]),
        "inviter admin",
    ),
    "revoke a token": (lambda op, site: op.revoke_token("gwt"), "inviter admin"),
    "list tokens": (lambda op, site: op.tokens(), "viewer inviter admin"),
    "give another group": (lambda op, site: op.invite("gw8", site.file(), groups=["db"]), "admin"),
    "give a role": (
        lambda op, site: op.invite("gw7", site.file(), groups=["vpn"], role="viewer"),
        "admin",
    ),
    "replace": (lambda op, site: op.invite("gw1", site.file(), replace=True), "admin"),
    "revoke": (lambda op, site: op.revoke("gw2"), "admin"),
    "confirm": (lambda op, site: op.confirm(), "admin"),
    "add": (lambda op, site: op.group_add("db", ["gw1"]), "admin"),
    "remove": (lambda op, site: op.group_remove("vpn", ["gw1"]), "admin"),
    "allow": (lambda op, site: op.group_allow("vpn", "db"), "admin"),
    "deny": (lambda op, site: op.group_deny("vpn", "vpn"), "admin"),
    "lifetime": (lambda op, site: op.group_lifetime("vpn", 60), "admin"),
    "add a key": (lambda op, site: op.authority.add(site.file()), "admin"),
    "sign": (lambda op, site: op.authority.adopt(), "admin"),
    "devices": (lambda op, site: op.devices(), "viewer admin"),
    "groups": (lambda op, site: op.groups(), "viewer admin"),
    "tunnels": (lambda op, site: op.tunnels(), "viewer admin"),
    "audit": (lambda op, site: op.audit(), "viewer admin"),
}


@pytest.mark.parametrize("role", ["device", "viewer", "inviter", "admin"])
def test_each_role_can_do_just_its_own_and_a_refusal_changes_nothing(site, role):
    for name in ("gw1", "gw2"):
        site.enrol(name, groups=["vpn"])
    site.server.token("gwt", site.file(), uses=1, groups=["vpn"])
    operator = site.admin("caller", site.server.authority.path, role=role, groups=["vpn"])
    for name, (act, roles) in ACTS.items():
        if role in roles.split():
            act(operator, site)
            continue
        before, files = records(site), set(site.scratch.iterdir())
        with pytest.raises(
            Refused, match=f"caller has the role {role}, and lacks the right to"
        ) as refusal:
            act(operator, site)
        assert refusal.value.reason is Reason.FORBIDDEN, name
        assert records(site) == before, name
        assert name == "add a key" or set(site.scratch.iterdir()) == files, name


def test_no_request_is_open_to_a_plain_device(site):
    desk = site.admin(role="device")._desk
    blank = {str: "a", bytes: b"", int: 0, bool: False, admin.Order: admin.Order()}
    for kind, result in admin.REQUESTS.values():
        fields = (
            blank.get(getattr(each, "__origin__", each), ())
            for each in kind.__annotations__.values()
        )
        request = kind(*fields)
        request = request._replace(last=None) if kind is admin.ListEvents else request
        with pytest.raises(Refused, match="lacks the right"):
            desk.ask(request, result)


@pytest.mark.parametrize("role", ["inviter", "admin"])
def test_a_prefix_bounds_all_that_a_role_does(site, role):
    outside, _ = site.enrol("db1"), site.admin("gw-boss")
    operator = site.admin("caller", site.server.authority.path, role=role, prefix="gw")
    site.server.token("db", site.file(), uses=1)
    agree(site.use(operator.invite("gw1", site.file()).file), outside)
    before = records(site)
    for act in (
        lambda: operator.invite("db2", site.file()),
        lambda: operator.token("g", site.file(), uses=1),
        lambda: operator.invite("gw2", site.file(), role="admin"),
        lambda: operator.invite("gw-boss", site.file(), replace=True),
        lambda: operator.revoke("db1"),
        lambda: operator.revoke("gw-boss"),
        lambda: operator.group_add("x", ["gw1", "db1"]),
        lambda: operator.group_allow("x", "default"),
        operator.confirm,
    ):
        with pytest.raises(Refused, match="lacks the right"):
            act()
    assert operator.tokens() == []
    assert records(site) == before


def test_the_last_admin_stays_and_a_revoked_ones_invites_and_tokens_are_void(site):
    first = site.admin("first")
    with pytest.raises(InputError, match="last admin"):
        first.revoke("first")
    used = site.use(first.invite("used", site.file()).file)
    invite, token = (
        first.invite("open", site.file()).file,
        first.token("t", site.file(), uses=5).file,
    )
    second = site.admin("second")
    assert first.revoke("first") == ["first"]
    for attempt in (first.devices, lambda: site.use(invite), lambda: site.use(token, name="t1")):
        with pytest.raises(Refused, match="revoked"):
            attempt()
    agree(used, site.enrol("other"))
    assert second.revoke("first") == []
    assert site.server.revoke("second", force=True) == ["second"]


def test_an_admin_whose_revocation_was_lost_cannot_silence_or_end_the_halt(site, pair):
    rogue = site.admin("rogue")
    saved = snapshot_server(site)
    site.server.revoke("rogue", force=True), pair[0].sync()
    roll_back_server(site, saved)
    site.time.advance(HOUR)
    rogue.confirm()
    pair[0].sync()
    assert rogue.is_halted()
    with pytest.raises(Refused, match="use --dir"):
        rogue.confirm()
    site.server.revoke("rogue", force=True), site.server.confirm(), pair[0].sync()
    assert not site.server.is_halted()


@pytest.mark.parametrize("lost", ["request", "reply"])
def test_an_invite_survives_a_lost_call_and_a_rerun(site, lost):
    operator, file, calls = site.admin(), site.file(), []

    def lose_the_second(request):
        calls.append(request)
        answer = site.wire.deliver(request) if len(calls) != 2 or lost == "reply" else None
        if len(calls) == 2:
            raise Unavailable("lost; try again")
        return answer

    site.wire.carry = lose_the_second
    with pytest.raises(Unavailable):
        operator.invite("alice", file)
    draft = file.read_bytes()
    operator.invite("alice", file)
    assert file.read_bytes() == draft
    assert site.use(file).name == "alice"
    assert site.events().count(("invited", "alice")) == 1


def test_hub_and_spokes_change_live_and_other_links_stay(operator):
    site = operator.site
    hub = site.enrol("hub", groups=["hub"])
    one, two = (site.enrol(name, groups=["spokes"]) for name in ("one", "two"))
    agree(one, two)
    assert operator.group_allow("spokes", "hub")
    assert operator.group_deny("spokes", "spokes")
    assert not operator.group_allow("hub", "spokes")
    first, _ = agree(hub, one), agree(two, hub)
    assert one.watch()
    for device in (one, two, hub) * 2:
        device.sync()
    with pytest.raises(Refused, match="no longer link"):
        one.session("two")
    assert operator.group_add("extra", ["one", "two"]) == ["one", "two"]
    assert operator.group_add("extra", ["one"]) == []
    agree(one, two)
    key = two.session("hub")
    operator.group_remove("spokes", "two")
    assert hub.watch()
    hub.sync()
    with pytest.raises(Refused, match="no longer link"):
        hub.collect("two", key.id)
    assert agree(hub, one).id[:8] == first.id[:8]
    groups = {each.name: each[1:3] for each in operator.groups()}
    assert (groups["spokes"], groups["hub"]) == ((1, ("hub",)), (1, ("hub", "spokes")))
    operator.group_add("spokes", "two")
    two.sync()
    agree(two, hub)


def test_many_members_change_in_batches_and_an_error_says_which_are_done(site, monkeypatch):
    monkeypatch.setattr("ska.common.operator.commands._MEMBERS_AT_ONCE", 2)
    names = [site.enrol(name).name for name in "abcde"]
    with pytest.raises(InputError, match="names before c are done; for the rest: x is unknown"):
        site.server.group_add("lab", ["a", "b", "c", "x", "e"])
    assert site.server.group_add("lab", names) == names[2:]
    assert site.server.group_remove("lab", names) == names


def test_a_group_shortens_its_links_and_a_restore_keeps_the_later_rule(site, pair):
    alice, bob = pair
    agree(alice, bob)
    saved = back_up(site)
    with pytest.raises(InputError, match="only shorten"):
        site.server.group_lifetime("default", 4 * DAY)
    site.server.group_lifetime("default", HOUR)
    restore.restore(site.path, saved)
    keep_up(site, 60, alice, bob, step=60)
    assert agree(alice, bob).expires_at <= site.time.now() + HOUR
    saved = back_up(site)
    site.lose_store(), restore.restore(site.path, saved)
    assert site.server.groups()[0].link_lifetime == HOUR


def test_a_token_enrols_its_number_of_devices_under_its_prefix(operator):
    site = operator.site
    token = operator.token("gw", site.file(), uses=3, groups=["vpn"])
    one, unnamed = site.use(token.file, name="GW1"), site.use(token.file)
    assert unnamed.name == "gw" + socket.gethostname().partition(".")[0].lower().removeprefix("gw")
    agree(one, unnamed), one.rekey()
    assert not site.use(token.file, one.home).is_new
    for name, words in (("gw1", "has that name"), ("db1", "start with gw")):
        with pytest.raises(SkaError, match=words):
            site.use(token.file, home := site.scratch / "again", name=name)
    site.use(token.file, home, name="gw3")
    with pytest.raises(Refused, match="no uses left"):
        site.use(token.file, name="gw4")
    assert [each[:5] for each in operator.tokens()] == [(token.id, "gw", "used up", 0, ("vpn",))]
    assert len(operator.devices(group="vpn")) == 3
    other, brief = (operator.token("gw", site.file(), uses=1, expires=time) for time in (DAY, 60))
    assert operator.revoke_token(other.id) == [other.id]
    site.time.advance(61)
    for file, words in ((other.file, "revoked"), (brief.file, "expired")):
        with pytest.raises(Refused, match=words):
            site.use(file, name="gw5")
    restore.restore(site.path, back_up(site))
    agree(one, unnamed)


def test_a_tokens_devices_expire_when_silent(site):
    token = site.server.token("vm", site.file(), uses=9, silence=2 * HOUR).file
    busy, gone, reborn = (site.use(token, name=f"vm{number}") for number in (1, 2, 3))
    agree(busy, gone)
    keep_up(site, 3 * HOUR, busy)
    assert site.statuses() == [("vm1", "active"), ("vm2", "expired"), ("vm3", "expired")]
    with pytest.raises(Refused, match="silent"):
        reborn.sync()
    site.use(token, name="vm3")
    keep_up(site, 26 * HOUR, site.enrol("other"))
    assert ("vm2", "revoked") in site.statuses()


def test_devices_come_in_pages_and_by_filter(operator):
    site = operator.site
    names = [f"n{number:02}" for number in range(30)]
    operator.invite_many({name: site.file() for name in names}, groups=["a_b"])
    operator.revoke("n07"), site.invite("n07", groups=["axb"])
    site.device_clock.skew = -90
    site.enrol("z").sync()
    pages, after = [], None
    while page := operator.devices(prefix="n", limit=8, after=after):
        pages.append([each.name for each in page])
        after = page[-1].name
    assert [len(set(page)) for page in pages] == [8, 8, 8, 6]
    assert [name for page in pages for name in page] == sorted([*names, "n07"])
    assert [each.name for each in operator.devices(status="revoked")] == ["n07"]
    assert len(operator.devices(group="a_b", status="invited", limit=100)) == 29
    [last] = operator.devices(after="n29")
    assert (last.version, last.clock_offset) == (ska.__version__, pytest.approx(-90, abs=2))


def test_tunnels_show_both_ends_with_the_unhealthy_first(operator):
    site = operator.site
    a, b, c = map(site.enrol, "abc")
    fresh = [Output("wireguard", "wg0", "fresh", "")]
    a.sync({"b": fresh, "c": fresh}), b.sync({"a": fresh})
    c.sync({"a": [Output("wireguard", "wg1", "stale", "no \x1b[0m peer")]})
    assert [(*each[:2], each.healthy, each.problem) for each in operator.tunnels()] == [
        ("a", "c", False, "c: no \\x1b[0m peer"),
        ("a", "b", True, None),
    ]
    operator.revoke("c"), a.sync({"c": []})
    site.time.advance(HOUR)
    assert [(each.peer, each.state) for each in operator.tunnels()] == [("b", "silent")]


def test_each_event_names_who_did_it_and_news_comes_once(operator):
    site = operator.site
    news = operator.news()
    site.use(operator.invite("alice", site.file()).file)
    invited, enrolled = news.read()
    assert (invited.event, enrolled.by) == ("invited", "alice")
    assert (invited.by == "admin") == isinstance(operator, Admin)
    operator.revoke("alice")
    assert [each.event for each in news.read()] == ["revoked"]
    assert list(news.read()) == []


def test_a_token_is_not_counted_as_a_device(deploy):
    site = deploy()
    site.invite("alice")
    for prefix in ("kept", "gone"):
        site.server.token(prefix, site.file(), uses=5)
    site.server.revoke_token("gone")
    with site.directory.store.reading() as records:
        assert records.devices.counts() == {"invited": 1, "active": 0, "suspended": 0, "revoked": 0}
    saved = backup.write(site.server, site.file())
    assert saved.devices == restore.check(site.path, saved.file).devices == 1


def test_a_home_that_only_administers_rekeys_too(deploy):
    site = deploy()
    admin = site.admin()
    [before] = admin.devices()
    site.time.advance(2 * DAY)
    admin.devices()
    [after] = admin.devices()
    assert after.keyed_at >= before.keyed_at + 2 * DAY
