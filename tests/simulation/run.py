"""Carrying out steps. Each `do_` method is a step, and takes the step's words."""

import logging
import shutil
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, permutations
from pathlib import Path
from typing import NamedTuple

from ska.common.logs import logger
from ska.device import invites
from ska.errors import InputError, SkaError
from ska.protocol import messages, rejoin
from ska.server import backup, restore, rotation
from tests.simulation import world
from tests.simulation.judge import Judge, Violation, require
from tests.simulation.script import seconds, shrink
from tests.simulation.world import DAY, FOUNDERS, MINUTE, Crash, Machine, Network, Site, Time

_BACKUP_DAYS = 30
_INVITE_DAYS = 7


class Saved(NamedTuple):
    """A backup, or a snapshot of the server's directory."""

    path: Path
    at: float
    decisions: list
    vault: tuple
    """The rotations and restores whose keys the vault then held."""


class Outcome(NamedTuple):
    value: object
    error: BaseException | None
    troubled: bool
    """Whether the network, or a crash, stood in the way."""


def run(steps):
    """Take the steps, then end all faults and check that the fleet mends. Return the outcomes.

    `steps` is a list, or one text with semicolons. Raise `Violation` if a property fails.
    """
    steps = [each.strip() for each in steps.split(";")] if isinstance(steps, str) else steps
    scheme = "hybrid" if "scheme hybrid" in steps else "classic"
    template = world.template(scheme)
    with world.scratch() as scratch, world.seeded_entropy(0), _log_kept() as logged:
        fleet = Fleet(Path(scratch), template, scheme)
        try:
            for step in (*steps, "mend"):
                fleet.take(step)
                require(not logged, "cause", f"the server logged an error: {logged}")
        except Violation as violation:
            violation.trace = fleet.trace
            raise
        except Exception as error:
            violation = Violation(type(error).__name__, error)
            violation.trace = fleet.trace
            raise violation from error
        finally:
            fleet.site.server.close()
    return fleet.trace


def shrunk(steps, rule):
    """Return as few of the steps as still break that rule."""

    def fails(fewer):
        try:
            run(fewer)
        except Violation as violation:
            return violation.rule == rule
        return False

    return shrink(steps, fails)


@contextmanager
def _log_kept():
    """No step damages anything, so the only alarm that a log may hold is a halt."""
    errors = []

    def keep(record):
        errors.extend([record.getMessage()] * (record.levelno == logging.ERROR))

    logger.addFilter(keep)
    try:
        yield errors
    finally:
        logger.removeFilter(keep)


class Fleet:
    def __init__(self, folder, template, scheme):
        self.trace = []
        self.time, self._folder, self._scheme, self._numbers = Time(), folder, scheme, count()
        self.site = Site(
            world.copy(template / "server", folder / "server"), template / "authority", self.time
        )
        self.judge = Judge(self.time, self.site)
        self.network = Network(self.time, self.site, self.judge.answered)
        self.machines, self._agents, self._pairs, self._invited = {}, set(), {}, {}
        self._vault, self._snapshots, self._replacements = (), [], {}
        self._backups = [self._saved(template / "empty.backup")]
        for name in FOUNDERS:
            machine = self._add_machine(name)
            world.copy(template / name, machine.home)
            machine.start()
            self.judge.add(machine)
            self.judge.decided("enrolment", machine)
        self._backups.append(self._saved(template / "founders.backup"))

    def take(self, step):
        self.trace.append(step)
        self.time.now += 1
        action, *words = step.split()
        getattr(self, f"do_{action.replace('-', '_')}")(*words)
        self._follow_replacements()
        self.judge.step_ended()

    # What users and agents do

    def do_scheme(self, _):
        """It has chosen the template."""

    def do_agent(self, name):
        self._agents.add(name)

    def do_issue(self, name, peer):
        issuer, collector = self._enrolled(name), self._enrolled(peer)
        if not issuer or not (collector or peer == "server"):
            return None
        self._pairs[name, peer] = True
        key, error, troubled = self._act(issuer, "issue", lambda: issuer.device.session(peer))
        if key:
            # Until it hears of a replacement, an issuer goes on with the name's former holder.
            while collector and collector.replaces and not self._is_pinned(issuer, collector):
                collector = collector.replaces
            return self.judge.issued(issuer, collector, key, troubled=troubled)
        if isinstance(error, SkaError):
            self.judge.not_issued(issuer, collector, error, troubled=troubled)
        return None

    def do_agree(self, name, peer):
        return (key := self.do_issue(name, peer)) and self._collect(key)

    def do_collect(self, back):
        if key := _latest([key for key in self.judge.keys if not key.collected], back):
            self._collect(key)

    def do_collect_again(self, back):
        if key := _latest([key for key in self.judge.keys if key.collected], back):
            self._collect(key)

    def do_sync(self, name):
        if machine := self._enrolled(name):
            self._act(machine, "sync", machine.device.sync)

    def do_rekey(self, name):
        if machine := self._enrolled(name):
            self.judge.rekeyed(machine, None)
            before = machine.read().prekey_number
            if not self._act(machine, "rekey", machine.device.rekey).error:
                require(machine.read().prekey_number > before, "P16", "a rekey kept the prekey")
                self.judge.rekeyed(machine, before + 1)

    def do_wait(self, span):
        """Long waits are taken in one stride, at whose end the agents catch up."""
        left = seconds(span)
        for stride in (61, left - 61) if left > 2 * MINUTE else (left,):
            self._keep_up_server()
            self.time.now += stride
        self.judge.time_passed(left)
        self._keep_up_server()
        self.do_agents()

    def do_agents(self):
        """Let the agents work until none has anything left to do."""
        agents = [each for each in map(self._enrolled, sorted(self._agents)) if each]
        busy, failed = list(agents), set()
        for _ in range(8):
            worked = [each for each in busy if self._keep_up(each, failed)]
            if not worked:
                break
            busy = [each for each in agents if each not in failed]
        else:
            raise Violation("livelock", "the agents keep waking each other")
        for issuer, collector in permutations(set(agents) - failed, 2):
            if (issuer.name, collector.name) in self._pairs and self._is_in_use(issuer, collector):
                self.judge.agents_ran(issuer, collector)

    def do_enrol(self, name):
        machine = self._replacements.get(name) or self.machines.get(name)
        if not machine or machine.device or not machine.invite:
            return
        _, error, troubled = self._act(machine, "enrol", machine.enrol)
        self._follow_replacements()
        turn, at = self._invited[machine]
        is_good = self.time.now - at < _INVITE_DAYS * DAY - MINUTE
        if error and not troubled and self.judge.must_enrol(machine, turn, is_good=is_good):
            raise Violation("P9", f"{machine} could not enrol: {error}")

    def do_reuse(self, name):
        """Try a spent invite or token in another home, if the server can know that it is spent."""
        machine = self._enrolled(name)
        if machine and machine.invite and self.judge.knows_spent(machine):
            thief = Machine(name, self._file(), self.time, self.network)
            with suppress(SkaError, Crash):
                thief.name, thief.invite = name if machine.invite_id else f"{name}2", machine.invite
                thief.enrol()
                raise Violation("P17", f"{name}'s spent invite enrolled")

    # What the operator does

    def do_invite(self, name):
        if name not in self.machines and (machine := self._invite(name, self.site.server.invite)):
            self.machines[name] = machine

    def do_token(self, name):
        token = partial(self.site.server.token, uses=1, expires=_INVITE_DAYS * DAY)
        if name not in self.machines and (machine := self._invite(name, token)):
            self.machines[name], machine.invite_id = machine, None

    def do_replace(self, name, where):
        """Invite a replacement, which `enrol` then puts in the same home or in a new one."""
        old = self._enrolled(name)
        if not old or name in self._replacements or not self.judge.holds("enrolment", old):
            return
        if new := self._invite(name, partial(self.site.server.invite, replace=True)):
            self._replacements[name], new.replaces = new, old
            if where == "in-place":
                new.home = old.home

    def do_revoke(self, name):
        if not (machine := self.machines.get(name)):
            return
        asking = {each.fingerprint for each in self.site.server.devices(status="waiting")}
        try:
            # A store that has lost a replacement revokes its former holder first.
            while self.site.server.revoke(name) and machine.replaces:
                pass
        except InputError:
            require(not self.judge.holds("enrolment", machine), "P11", f"{name} is not known")
            return
        if waiting := self._replacements.pop(name, None):
            self.judge.of[waiting].revoked = True
        # Links with a device of which the store knows nothing run until they expire.
        while machine:
            self.judge.of[machine].revoked = True
            asks = machine.device and machine.read().fingerprint.hex() in asking
            is_known = asks or self.judge.holds("enrolment", machine)
            if is_known and not self.judge.holds("revocation", machine):
                self.judge.decided("revocation", machine)
            machine = machine.replaces

    def do_group(self, change, group, name):
        """Only the group `default` gives a right that the devices need."""
        with suppress(InputError):
            self._operate(lambda: getattr(self.site.server, f"group_{change}")(group, [name]))
        self._look_at_groups()

    def do_rule(self, change, group):
        self._operate(lambda: getattr(self.site.server, f"group_{change}")(group, group))
        self._look_at_groups()

    def do_rotate(self):
        rotation.rotate(self.site.server)
        self._vault = (*self._vault, self.judge.turn())
        self.judge.decided("rotation")

    def do_confirm(self, how):
        """Do as the manual says: repeat lost revocations, then confirm all, or also by name."""
        for name, machine in self.machines.items():
            if self.judge.of[machine].revoked and not self.judge.holds("revocation", machine):
                self.do_revoke(name)
        self._confirm(None)
        waiting = self.site.server.devices(status="waiting") if how == "each" else []
        listed = " ".join(each.note for each in waiting)
        for machine in self._live():
            if listed and (application := machine.read().application):
                code = rejoin.code(messages.request_digest(application.request))
                if code in listed:
                    self._confirm([f"{machine.name}/{code}"])
                    if not self.judge.holds("enrolment", machine):
                        self.judge.enrolled(machine)
                        self._look_at_groups()
        if how == "each":
            for each in self.site.server.devices(status="suspended"):
                self._confirm([each.name])

    def do_back_up(self):
        self._backups.append(self._saved(Path(backup.write(self.site.server, self._file()).file)))

    def do_restore(self, back, *, lose=False):
        saved, judge = _latest(self._backups, back), self.judge
        in_vault = set(saved.vault[-1:]) <= set(self._vault)
        if not in_vault or self.time.now - saved.at > _BACKUP_DAYS * DAY:
            return
        if judge.clock_was_wrong_for_a_day:
            return
        with self.site.stopped():
            if lose:
                shutil.rmtree(self.site.path / "store")
            try:
                restore.restore(self.site.path, saved.path, clock=self.site.clock)
            except SkaError as error:
                raise Violation("P15", f"a backup no longer opens: {error}") from None
        self._vault = (*self._vault, judge.turn())
        kept = [] if lose else [each for each in judge.decisions if each not in saved.decisions]
        judge.store_changed(saved.decisions + kept, went_back=lose)
        judge.decided("restore")
        self._look_at_groups()

    # Faults

    def do_lose_store(self, back):
        self.do_restore(back, lose=True)

    def do_snapshot(self):
        with self.site.stopped():
            self._snapshots.append(self._saved(world.copy(self.site.path, self._file())))

    def do_roll_back(self, back):
        if saved := _latest(self._snapshots, back):
            with self.site.stopped():
                world.copy(saved.path, self.site.path)
            self._vault = saved.vault
            self.judge.store_changed(saved.decisions, went_back=True)
            self._look_at_groups()

    def do_copy(self, name):
        if machine := self._enrolled(name):
            machine.copies.append(world.copy(machine.home, self._file()))

    def do_put_back(self, name, back):
        if (machine := self._enrolled(name)) and (saved := _latest(machine.copies, back)):
            lost = machine.read()
            world.copy(saved, machine.home)
            self.judge.home_put_back(machine, lost)
            self.do_reboot(name)

    def do_mishap(self, kind, before, readings):
        self.network.mishap = kind, int(before), int(readings)

    def do_deliver(self):
        if self.network.delayed and not self.site.down:
            self.network.deliver(*self.network.delayed.pop(0))

    def do_replay(self, back):
        if (sent := _latest(self.network.sent, back)) and not self.site.down:
            self.network.deliver(*sent)

    def do_crash(self, name, readings):
        if machine := self.machines.get(name):
            machine.clock.readings_left = int(readings)

    def do_reboot(self, name):
        if name == "server":
            self.site.restart()
        elif machine := self._enrolled(name):
            machine.clock.reboot()
            machine.start()
            self.judge.of[machine].rebooted = True

    def do_skew(self, name, span):
        party = self.site if name == "server" else self.machines.get(name)
        if party and party.clock.skew != seconds(span):
            party.clock.skew = seconds(span)
            self.judge.clock_stepped(None if party is self.site else party)

    def do_down(self):
        self.site.down = True

    def do_up(self):
        self.site.down = False

    def do_cut(self, name):
        if machine := self.machines.get(name):
            machine.cut_off = True

    def do_reconnect(self, name):
        if machine := self.machines.get(name):
            machine.cut_off = False

    def do_mend(self):
        """P9 and P17: once the faults end, every device works again with no new invite."""
        self.site.down, self.network.mishap = False, None
        self.do_skew("server", "0s")
        for name, machine in list(self.machines.items()):
            machine.cut_off, machine.clock.readings_left = False, None
            self.do_skew(name, "0s")
            self.do_enrol(name)
        for _ in range(4):
            errors = [self._act(each, "sync", each.device.sync).error for each in self._live()]
            if not any(errors) and not self.judge.halted:
                break
            self.do_confirm("each")
        else:
            raise Violation("P17", f"the fleet does not mend: {[str(e) for e in errors if e]}")
        if self.judge.has_barred:
            self.do_rule("allow", "default")
            for machine in self._live():
                self.do_group("add", "default", machine.name)
        for key in [key for key in self.judge.keys if not key.collected][-3:]:
            self._collect(key)
        # A revoked collector may have been the only witness to its own lost revocation.
        if self.judge.halted:
            self.do_confirm("each")
        live = {each.name for each in self._live()} | {"server"}
        for name, peer in [pair for pair in self._pairs if live.issuperset(pair)]:
            self._agree_at_last(name, peer)

    def _agree_at_last(self, name, peer):
        issuer, collector = self.machines[name], self.machines.get(peer)
        if self.judge.is_ahead_of(issuer, collector):
            self.do_rekey(peer)
        if self.judge.is_ahead_of(issuer, collector):
            require(self.judge.clock_was_wrong, "P14", f"{peer}'s rekey took too low a number")
            issuer.device.repin(peer, collector.device.status().fingerprint)
        if not self.judge.is_settled(issuer, collector):
            self.do_sync(peer), self.do_sync(name)
        while (key := self.do_issue(name, peer)) and self.judge.is_spent(key):
            pass
        require(key and self._collect(key), "P14", f"{name} and {peer} do not agree in the end")

    def _invite(self, name, command):
        machine = Machine(name, self._file(), self.time, self.network)
        machine.invite = self._file()
        if not self._operate(lambda: command(name, machine.invite, scheme=self._scheme)):
            return None
        require(not self.judge.halted, "P17", "the server made an invite while halted")
        machine.invite_id = invites.read(machine.invite).terms.device_id
        self._invited[machine] = self.judge.turn(), self.time.now
        self.judge.add(machine)
        return machine

    def _follow_replacements(self):
        """The name passes on at the server's commit, of which a crash may hide the answer."""
        for name, new in list(self._replacements.items()):
            with self.site.server.directory.store.reading() as records:
                row = records.devices.get(new.invite_id)
            if row and row.keyed:
                self.machines[name] = self._replacements.pop(name)
                if not self.judge.holds("enrolment", new):
                    self.judge.enrolled(new)
                if new.home == new.replaces.home:
                    new.replaces.device = None
                self._look_at_groups()

    def _look_at_groups(self):
        """A store that went back has older groups, so read which ones it holds."""
        with self.site.server.directory.store.reading() as records:
            rows = {name: records.devices.named(name) for name in self.machines}
            barred = {
                self.machines[name]
                for name, row in rows.items()
                if row and not records.groups.between(row.groups & {"default"}, {"default"})[0]
            }
        self.judge.barred(barred)

    def _is_pinned(self, issuer, collector):
        return issuer.pin(collector.name).fingerprint == collector.fingerprint

    def _act(self, machine, what, action):
        """Have a device do something, and show the judge all that can be seen of it."""
        network, judge, value, error = self.network, self.judge, None, None
        troubles, answered, sent = network.troubles, network.answered, len(network.sent)
        try:
            value = action()
        except SkaError as raised:
            error = raised
        except Crash as crash:
            error = crash
            if machine.device:
                machine.start()
        disturbed = network.troubles > troubles or isinstance(error, Crash)
        troubled = disturbed or self.site.down or machine.cut_off
        said = f"{type(error).__name__} {getattr(error, 'reason', '')}" if error else "ok"
        self.trace.append(f"    {machine} {what}: {said.strip()}")
        if network.answered > answered:
            judge.reached(machine)
        if isinstance(error, SkaError):
            judge.failed(machine, error, troubled=troubled)
        if machine.device and what != "watch" and (disturbed or len(network.sent) > sent):
            judge.inspected(machine, whole=what == "sync" and not (error or troubled))
        return Outcome(value, error, troubled)

    def _collect(self, key):
        collector, issuer = key.collector, key.issuer.name
        if collector and not collector.device:
            return False
        if collector:
            got, error, troubled = self._act(
                collector, "collect", lambda: collector.device.collect(issuer, key.id)
            )
        else:
            got, error, troubled = None, None, False
            try:
                got = self.site.server.collect(issuer, key.id)
            except SkaError as raised:
                error = raised
                require("typo" not in str(error), "typo", f"the server: {error}")
            self.trace.append(f"    server collect: {type(error).__name__ if error else 'ok'}")
        if got:
            self.judge.collected(key, got.reveal(), troubled=troubled)
        elif isinstance(error, SkaError):
            self.judge.not_collected(key, error, troubled=troubled)
        return bool(got)

    def _keep_up(self, machine, failed):
        """Do what an agent does: watch, sync, renew. Return whether there was work."""
        device, due = machine.device, self.time.now - machine.agent_synced_at >= 5 * MINUTE
        if not due:
            due, error, _ = self._act(machine, "watch", device.watch)
            if error:
                failed.add(machine)
                return False
        if due:
            machine.agent_synced_at = self.time.now
            _, error, troubled = self._act(machine, "sync", device.sync)
            if error or troubled:
                failed.add(machine)
                return False
        self.judge.watched(machine)
        for peer in device.in_use():
            sent = len(self.network.sent)
            _, error, troubled = self._act(machine, "renew", lambda at=peer: device.renew(at))
            if troubled:
                failed.add(machine)
                return False
            due |= not error and len(self.network.sent) > sent
        return due

    def _is_in_use(self, issuer, collector):
        return issuer.read(collector.name).in_use

    def _keep_up_server(self):
        if not self.site.down:
            self.site.upkeep.run()

    def _confirm(self, wanted):
        admitted = self.site.server.confirm(wanted)
        self.trace.append(f"    confirmed: {admitted}")
        self.judge.confirmed([self.machines[name] for name in admitted], everyone=wanted is None)

    def _operate(self, command):
        """Return None if the command is refused for a halt."""
        try:
            return command()
        except SkaError:
            if not self.judge.halted:
                raise
            return None

    def _add_machine(self, name):
        self.machines[name] = Machine(name, self._file(), self.time, self.network)
        return self.machines[name]

    def _enrolled(self, name):
        machine = self.machines.get(name)
        return machine if machine and machine.device else None

    def _live(self):
        enrolled = (each for each in self.machines.values() if each.device)
        return [each for each in enrolled if not self.judge.of[each].revoked]

    def _saved(self, path):
        return Saved(path, self.time.now, self.judge.decisions, self._vault)

    def _file(self):
        return self._folder / str(next(self._numbers))


def _latest(items, back):
    """Count from the end, and stop at the start."""
    return items[max(len(items) - 1 - int(back), 0)] if items else None
