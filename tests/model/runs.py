"""Turning the files in model/ into runs of Verifpal. docs/specification/model.md has the format."""

import json
import re
import subprocess
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec

from tests.harness.services import CACHE, ROOT

VERIFPAL = CACHE / "verifpal-1.6.7/bin/verifpal"
FOLDER = ROOT / "model"
MAX_SECONDS = 240
"""Verifpal sets no bound of its own on a search."""
KEMS = {"X25519": "PUBKEY(x25519_", "ML-KEM": "PUBKEY(mlkem_"}
"""How the models spell each KEM's public keys. Once it is broken, they give the private ones."""


class Difference(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    name: str
    at: dict[str, str] = {}
    replace: dict[str, str] = {}
    guarded: list[str] = []

    def applied_to(self, text):
        places = {f"// at {at}\n": f"{added}\n// at {at}\n" for at, added in self.at.items()}
        for old, new in (places | self.replace).items():
            if old not in text:
                raise ValueError(f"{self.name!r} changes {old!r}, which the model does not have")
            text = text.replace(old, new)
        for way in self.guarded:
            text, count = re.subn(rf"(?m)^({way}: )(.*)", _guard, text)
            if not count:
                raise ValueError(f"{self.name!r} guards {way!r}, which the model does not have")
        return text


def _guard(message):
    return message[1] + ", ".join(f"[{value}]" for value in re.findall(r"\w+", message[2]))


class Twin(Difference, kw_only=True):
    breaks: list[str]
    broken: str | None = None


class Scenario(Difference, kw_only=True):
    attacker: str = "active"
    sessions: int = 2
    truncated: bool = False
    holds: dict[str, list[str]] = {}
    falls: list[str] = []
    broken: list[str] | None = None
    twin: list[Twin] = []

    @property
    def held(self):
        return [query for queries in self.holds.values() for query in queries]


class Model(msgspec.Struct, forbid_unknown_fields=True):
    queries: dict[str, str]
    scenario: list[Scenario]


class Run(NamedTuple):
    title: str
    text: str
    attacker: str
    sessions: int
    queries: dict[str, str]
    attacked: bool
    """Whether each query must have an attack, or none may."""
    truncated: bool = False
    """Whether the search may stop at Verifpal's limit on the depth of a term."""

    def source(self):
        public = ", ".join(sorted(set(re.findall(r"\b[lp]_\w+", self.text))))
        known = "".join(f"principal {each}[knows public {public}]\n" for each in self.principals())
        queries = "".join(f"\t{query}\n" for query in self.queries.values())
        return f"attacker[{self.attacker}]\n{known}{self.text}queries[\n{queries}]\n"

    def principals(self):
        return list(dict.fromkeys(re.findall(r"\bprincipal (\w+)\[", self.text)))

    def unhindered(self):
        """With nobody in the way, each party must reach its end, where it gives a secret away."""
        ends = {each: f"end_of_{each.lower()}" for each in self.principals()}
        text = "".join(f"principal {who}[generates {x}\nleaks {x}]\n" for who, x in ends.items())
        queries = {who: f"confidentiality? {x}" for who, x in ends.items()}
        return Run(self.title, self.text + text, "passive", 1, queries, attacked=True)

    def verify(self, seconds=MAX_SECONDS):
        """Return Verifpal's report on each query."""
        with TemporaryDirectory() as folder:
            (path := Path(folder, "model.vp")).write_text(self.source())
            # On a terminal, Verifpal would look online for a newer release.
            done = subprocess.run(
                [VERIFPAL, "verify", path, "--format", "json", "--sessions", str(self.sessions)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=seconds,
                env={"VERIFPAL_THREADS": "1"},
            )
        if done.returncode:
            raise ValueError(f"Verifpal refuses {self.title!r}: {done.stdout[:2000]}{done.stderr}")
        reports = json.loads(done.stdout)["models"][0]["analysis"]["queries"]
        return dict(zip(self.queries, reports, strict=True))

    def surprises(self, reports):
        """Return what is not as declared, with Verifpal's account of it."""
        return {
            name: report["summary"] or f"no attack: {report['envelope']['summary']}"
            for name, report in reports.items()
            if report["resolved"] != self.attacked
            or not (self.attacked or self.truncated or report["envelope"]["exhausted"])
        }


def read(path):
    return re.sub(
        r"(?m)^// include (\S+)\n", lambda found: read(FOLDER / found[1]), path.read_text()
    )


def models():
    return {
        path.stem: msgspec.convert(tomllib.loads(path.read_text()), Model)
        for path in sorted(FOLDER.glob("*.toml"))
    }


def _runs(name, model, scenario):
    def run(title, text, kem, queries, attacked):
        if kem:
            weak = KEMS[kem].replace("(", "[weak](")
            text = Difference(name=kem, replace={KEMS[kem]: weak}).applied_to(text)
        title = ": ".join(filter(None, [name, scenario.name, kem and f"{kem} broken", title]))
        asked = {each: model.queries[each] for each in queries}
        bounds = scenario.attacker, scenario.sessions
        return Run(title, text, *bounds, asked, attacked, scenario.truncated)

    text = scenario.applied_to(read(FOLDER / f"{name}.vp"))
    present = [kem for kem, spelling in KEMS.items() if spelling in text]
    kems = (present if scenario.broken is None else scenario.broken) or [None]
    if scenario.held:
        yield from (run("", text, kem, scenario.held, attacked=False) for kem in kems)
    if scenario.falls:
        yield run("what falls", text, kems[0], scenario.falls, attacked=True)
    for twin in scenario.twin:
        kem = twin.broken or kems[0]
        yield run(f"twin, {twin.name}", twin.applied_to(text), kem, twin.breaks, attacked=True)


def runs():
    return [
        run
        for name, model in models().items()
        for scenario in model.scenario
        for run in _runs(name, model, scenario)
    ]
