"""Choosing a run's steps from its seed, and shrinking a list of steps that fails.

A step is a line of words. It names no outcome of an earlier step, and does nothing where it makes
no sense, so any part of a list is a list too.
"""

import random

from tests.simulation.world import FOUNDERS

STEPS = 30

_NEWCOMER = "d"
_WAITS = ("20s", "4m", "6m", "6m", "1h", "9h", "20h", "25h", "25h", "46h", "70h", "4d", "16d")
_SKEWS = ("10m", "-10m", "2h", "-2h", "4d", "-4d", "31d", "3650d", "-20000d")
_LOSSES = ("drop", "drop-answer", "old-answer", "double", "slow", "delay")
_KILLS = ("kill-sender", "kill-receiver", "kill-server")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def seconds(text):
    return int(text[:-1]) * _SECONDS[text[-1]]


def generate(seed, length=STEPS):
    """Each seed mixes only some kinds of fault, so that those few meet each other often."""
    rng = random.Random(seed)
    pick, names = rng.choice, list(FOUNDERS)

    def device():
        # Mostly one pair, whose history then grows deep.
        return pick(names[:2] * 3 + names)

    def pair():
        issuer = device()
        while (collector := device()) == issuer:
            pass
        return f"{issuer} {'server' if rng.random() < 0.1 else collector}"

    def work():
        return pick(
            [f"agree {pair()}"] * 4
            + [f"issue {pair()}", f"issue {pair()}", f"collect {rng.randrange(3)}"]
            + [f"sync {device()}"] * 3
            + [f"wait {pick(_WAITS)}"] * 3
            + ["agents", f"collect-again {rng.randrange(3)}"]
        )

    def newcomer():
        names[:] = [*FOUNDERS, _NEWCOMER, _NEWCOMER]
        return [f"{step} {_NEWCOMER}" for step in (pick(("invite", "token")), "enrol", "reuse")]

    def replacement():
        who = device()
        return [f"replace {who} {pick(('in-place', 'elsewhere'))}", f"enrol {who}", "agents"]

    def regrouping():
        # The group `other` has one member at most, so changes to it must disturb nothing.
        who, group = device(), pick(("default", "default", "other"))
        if rng.random() < 0.3:
            return [f"rule deny {group}", "agents", f"rule allow {group}"]
        if group == "other":
            return ["group add other a", "group remove other a"]
        return [f"group remove {group} {who}", "agents", f"group add {group} {who}"]

    def confirm():
        return pick(("confirm all", "confirm each", "confirm each"))

    def skew(who):
        return [f"skew {who} {pick(_SKEWS)}", *pick(([], [f"reboot {who}"])), f"skew {who} 0s"]

    def outage():
        """It begins just after a renewal, or whenever the steps before it allow."""
        both, who = pair(), pick((None, None, device()))
        start, end = (f"cut {who}", f"reconnect {who}") if who else ("down", "up")
        renewal = pick(("", f"agree {both}; wait 25h; issue {both}; "))
        return [f"{renewal}{start}; agree {both}", f"wait {pick(_WAITS)}; agree {both}", end]

    def wrong_server():
        issuer, collector = pair().split()
        before = pick((f"issue {issuer} {collector}", f"issue {issuer} server", "back-up; rotate"))
        after = "restore 0" if "rotate" in before else f"sync {collector}; collect 0"
        wrong = f"skew server {pick(_SKEWS)}; wait {pick(_WAITS[:7])}"
        return [f"{before}; {wrong}", f"skew server 0s; {after}"]

    def change():
        return pick((f"rekey {device()}", f"rekey {device()}", "wait 25h", f"revoke {device()}"))

    def going_back(save, *back):
        return [*save, change(), f"agree {pair()}", *back, f"sync {device()}", confirm()]

    def home():
        return [f"copy {(who := device())}"], f"put-back {who} {rng.randrange(2)}"

    def home_and_server():
        save, back = home()
        return going_back([*save, "snapshot"], back, "roll-back 0")

    # Each fault is a story, whose lines keep their order but mix with those of others.
    faults = [
        lambda: [f"mishap {pick(_LOSSES)} {rng.randrange(5)} 0"],
        lambda: [f"mishap {pick(_KILLS)} {rng.randrange(5)} {rng.randrange(5)}"],
        lambda: [f"mishap delay {rng.randrange(4)} 0", "deliver"],
        lambda: [f"replay {rng.randrange(20)}"],
        lambda: [f"crash {device()} {rng.randrange(40)}"],
        lambda: [f"reboot {pick([device(), device(), 'server'])}"],
        outage,
        wrong_server,
        lambda: [f"cut {(who := device())}", f"wait {pick(_WAITS)}", f"reconnect {who}"],
        lambda: skew(device()),
        lambda: skew("server"),
        lambda: [f"rekey {device()}"],
        lambda: [f"revoke {device()}", "agents"],
        lambda: ["rotate"],
        newcomer,
        replacement,
        regrouping,
        lambda: going_back(*home()),
        lambda: going_back(["snapshot"], f"roll-back {rng.randrange(2)}"),
        home_and_server,
        lambda: ["back-up", f"restore {rng.randrange(3)}"],
        lambda: going_back(["back-up"], f"lose-store {rng.randrange(3)}"),
    ]
    chosen, stories = rng.sample(faults, rng.randint(3, 8)), []
    steps = ["scheme hybrid"] * (seed % 25 == 24)
    steps += [f"agent {name}" for name in pick(("", "a", "b", "ab", "ab", "abcd"))]
    steps.append("agree a b")
    while len(steps) < length:
        luck = rng.random()
        stories = [story for story in stories if story]
        if luck < (0.15 if stories else 0.5):
            stories.append(pick(chosen)())
            steps += stories[-1].pop(0).split("; ")
        elif luck < 0.65 and stories:
            steps += pick(stories).pop(0).split("; ")
        else:
            steps.append(work())
    return steps


def shrink(steps, fails):
    """Return a part of `steps` that still `fails`, and from which no single step can be left."""
    size = max(len(steps) // 4, 1)
    while True:
        before, end = len(steps), len(steps)
        while end > 0:
            start = max(end - size, 0)
            if fails(fewer := steps[:start] + steps[end:]):
                steps = fewer
            end = start
        if size == 1 and len(steps) == before:
            return steps
        size = max(size // 2, 1)
