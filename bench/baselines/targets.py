"""What is compared with what, the goal for each ratio, and where the work differs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bench import stats, view
from bench.results import Cell

# What each cell measures. Braces are filled from its parameters.
WORK = {
    "library": "Enrolment through the library",
    "plain": "Enrolment through the library, no TLS",
    "plain-far": "Enrolment with no TLS, on a long path",
    "round-trip": "one round trip of that path",
    "process": "`ska enroll`",
    "library-cosmian": "Enrolment through the library, on Cosmian",
    "paper-cosmian": "`ska enroll`, paper profile, on Cosmian",
    "prototype": "the published sequence",
    "prototype-keyed": "the published sequence, KMS keys made beforehand",
    "s_server": "mutual TLS, openssl s_server",
    "handshake": "mutual TLS, tuned",
    "threads": "{users} users at once",
    "processes": "{users} users, a process each",
    "prototypes": "as many of the published sequence",
    "key": "One key, issued and collected",
    "writes": "two bare durable writes",
    "batch": "Keys in batches of 100",
    "link": "A new link, to its first collected key",
    "sync": "A sync on a kept connection",
    "kdc": "Kerberos service tickets",
    "etsi-1": "An ETSI 014 pair, 1 connection",
    "etsi-16": "An ETSI 014 pair, 16 connections",
    "release-1": "the other release, 1 connection",
    "release-16": "the other release, 16 connections",
    "session": "`ska session`",
    "python": "bare Python start",
    "entropy": "`entropy report`, 1 MB",
    "ea_non_iid": "NIST's ea_non_iid",
    "hub-busy": "The agent's CPU for a tunnel and period, busy hub of {tunnels}",
    "hub-idle": "The agent's CPU for a tunnel and period, idle hub of {tunnels}",
    "rosenpass": "Rosenpass",
    "enrolment-large": "Enrolment, {devices:,} devices",
    "enrolment-small": "enrolment, {devices} devices",
    "link-large": "Link, {peers:,} peers",
    "link-small": "link, {peers} peers",
    "key-large": "Key, {peers:,} peers",
    "key-small": "key, {peers} peers",
    "page-large": "Page of devices, {devices:,} devices",
    "page-small": "page, {devices} devices",
    "invite-large": "Invite, {devices:,} devices",
    "invite-small": "invite, {devices} devices",
    "regroup-large": "Change of groups, {devices:,} devices",
    "regroup-small": "change of groups, {devices} devices",
}


@dataclass(frozen=True)
class Goal:
    """`work` should be `factor` times faster than `baseline`, or at most that much slower."""

    part: str
    work: str
    baseline: str
    factor: float
    faster: bool = True
    series: str | None = None
    baseline_series: str | None = None
    """If it is not `series`."""


GOALS = (
    Goal("enrol", "paper-cosmian", "prototype-keyed", 5),
    Goal("enrol", "library", "prototype", 100),
    Goal("enrol", "plain", "prototype", 250),
    Goal("enrol", "plain-far", "round-trip", 2.1, faster=False),
    Goal("enrol", "process", "prototype", 5),
    Goal("enrol", "paper-cosmian", "prototype", 5),
    Goal("enrol", "plain", "s_server", 0.5, faster=False, series="server_cpu_ms"),
    Goal("enrol", "library", "s_server", 1, faster=False, series="server_cpu_ms"),
    Goal("enrol", "library", "handshake", 1.5, faster=False, series="server_cpu_ms"),
    Goal("enrol", "library-cosmian", "library", 1.5, faster=False),
    Goal("users", "threads", "prototypes", 30, series="all_done_ms"),
    Goal("users", "processes", "prototypes", 3, series="all_done_ms"),
    Goal("keys", "key", "s_server", 2),
    Goal("keys", "key", "handshake", 3),
    Goal("keys", "key", "writes", 1.5, faster=False),
    Goal("keys", "key", "kdc", 1, series="per_key_ms"),
    Goal("keys", "batch", "kdc", 20, series="per_key_ms"),
    Goal("keys", "link", "handshake", 5, faster=False),
    Goal("keys", "sync", "kdc", 1, False, series="server_cpu_ms", baseline_series="per_key_ms"),
    Goal("keys", "session", "python", 7, faster=False),
    Goal("etsi", "etsi-1", "release-1", 3),
    Goal("etsi", "etsi-16", "release-16", 2),
    Goal("entropy", "entropy", "ea_non_iid", 3),
    Goal("tunnels", "hub-busy", "rosenpass", 0.5, faster=False),
    Goal("tunnels", "hub-idle", "rosenpass", 0.5, faster=False),
    Goal("scale", "enrolment-large", "enrolment-small", 1.5, faster=False),
    Goal("scale", "link-large", "link-small", 1.5, faster=False),
    Goal("scale", "key-large", "key-small", 1.5, faster=False),
    Goal("scale", "page-large", "page-small", 2, faster=False),
    Goal("scale", "invite-large", "invite-small", 2, faster=False),
    Goal("scale", "regroup-large", "regroup-small", 2, faster=False),
)

_PROTOTYPE = (
    "The published sequence, in our rewrite, makes its KMS keys in every run, and starts 15 `ckms` "
    "processes, each with a new TLS connection. SKA's wrap keys and invites are made beforehand, "
    "and it also makes identity keys. Only the paper profile on Cosmian has the sequence's "
    "Argon2id cost, RSA certificates and KMS."
)
DIFFERENCES = {
    "prototype": _PROTOTYPE,
    "prototype-keyed": "The like-for-like row is `ska enroll` with the paper profile on Cosmian, "
    "against the published sequence with its KMS keys made beforehand, which leaves it 11 `ckms` "
    "processes. Both start with wrap keys in the same KMS and a credential at the client, and are "
    "timed as whole processes until the client holds a symmetric key.",
    "prototypes": _PROTOTYPE,
    "handshake": "Mutual TLS is X25519MLKEM768 with one ML-DSA-65 certificate each way. The tuned "
    "one uses cryptography's OpenSSL, with no tickets and a ready chain. TLS stores nothing and "
    "needs no enrolment. SKA's enrolment includes a TLS handshake and a durable commit; its key "
    "needs no network.",
    "kdc": "The KDC answers one request a key over UDP, sees every key and writes nothing; the "
    "service's decryption is not counted. SKA issues and collects on an open link, with no "
    "network, and makes two durable writes for each key or batch.",
    "release-1": "Each release runs its own key server and two agents, under the load of `bench "
    "agent`. A pair is one key, issued at one agent and collected at the other. Its time is that "
    "of a run, over the pairs made.",
    "ea_non_iid": "ea_non_iid runs SP 800-90B's estimators; `entropy report` adds SP 800-22 and "
    "ent's figures.",
    "rosenpass": "Each hub keys its own wireguard-go every two minutes, and the `wg` processes "
    "that it starts are counted. Rosenpass makes a key exchange each time, stores nothing and "
    "never reads the interface. The agent takes a key from a link with a durable write, and reads "
    "the interface back, more often if packets pass. Its key server is not counted.",
    "link-small": "The peers are real devices, and the store's other devices are copies of one. "
    "Each timed enrolment or link adds a device to its deployment, and each link a peer.",
}


class Outcome(NamedTuple):
    goal: Goal
    ours: Cell | None
    theirs: Cell | None

    def samples(self, cell: Cell | None) -> list[float]:
        if cell is None:
            return []
        series = (cell is self.theirs and self.goal.baseline_series) or self.goal.series
        return cell.series.get(series, []) if series else cell.samples_ms

    @property
    def ratio(self) -> stats.Estimate:
        """Of the medians, the way round that the goal is put."""
        above, below = (self.theirs, self.ours) if self.goal.faster else (self.ours, self.theirs)
        _, percent = stats.overhead(self.samples(above), self.samples(below))
        return stats.Estimate(*(1 + value / 100 for value in percent))

    def verdict(self, ratio: stats.Estimate) -> str:
        if any(cell and cell.failures for cell in (self.ours, self.theirs)):
            return "runs failed"
        if math.isnan(ratio.value):
            return "not measured"
        met = (
            ratio.value >= self.goal.factor if self.goal.faster else ratio.value <= self.goal.factor
        )
        close = ratio.low < self.goal.factor < ratio.high
        return ("met" if met else "missed") + (", within noise" if close else "")


def outcomes(cells: Sequence[Cell]) -> Iterator[Outcome]:
    """One for each goal of the parts that ran. Each compares two cells of one file and sweep."""
    for own in view.group(cells, lambda c: (c.params.get("file"), c.params.get("sweep"))).values():
        found = {(cell.params["part"], cell.params["work"]): cell for cell in own}
        parts = {part for part, _ in found}
        for goal in GOALS:
            if goal.part in parts:
                ours, theirs = (found.get((goal.part, work)) for work in (goal.work, goal.baseline))
                yield Outcome(goal, ours, theirs)
