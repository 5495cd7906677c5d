"""Targets in `entropy` and `bench`, and the options of all three commands."""

import argparse
import base64
import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, mlkem, rsa

import entropy.cli
import ska.cli
from bench import compare, experiments, report
from bench.errors import BenchError
from bench.net import Conditions
from bench.results import Results
from entropy.decode import decode
from entropy.sample import InputError
from ska.common.pki import CertificateAuthority
from ska_kit import figures, terminal
from tests.fuzz.lab import Case, text


def _decoder(seeds, **options):
    def read(data):
        sample = decode(data, **options)
        sizes = sample.key_sizes or 1
        whole = (
            len(sample.data) % sizes == 0
            if isinstance(sizes, int)
            else sum(sizes) == len(sample.data)
        )
        assert whole, "the keys do not add up to the data"

    return Case(read, seeds, InputError)


def lines(_lab):
    keys = [os.urandom(32) for _ in range(3)]
    spellings = {
        "bits": [lambda key: f"0b{int.from_bytes(key):0256b}"],
        "hex": [bytes.hex, lambda key: key.hex(":"), lambda key: f"# key\n0x{key.hex()}"],
        "base64": [lambda key: base64.b64encode(key).decode()],
    }
    files = {
        name: ["\n".join(map(spell, keys)).encode() for spell in ways]
        for name, ways in spellings.items()
    }
    every = [file for some in files.values() for file in some]
    return {name: _decoder(some, format=name) for name, some in files.items()} | {
        "detected": _decoder(
            [*every, every[1].decode().encode("utf-16"), keys[0], b"Plain words."]
        ),
        "sized": _decoder(every, key_size=16),
    }


def containers(_lab):
    pem, der = serialization.Encoding.PEM, serialization.Encoding.DER
    private = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    public = serialization.PublicFormat.SubjectPublicKeyInfo
    keys = [
        ec.generate_private_key(ec.SECP256R1()),
        rsa.generate_private_key(65537, 1024),
        ed25519.Ed25519PrivateKey.generate(),
        mlkem.MLKEM768PrivateKey.generate(),
    ]
    files = [
        2 * keys[0].private_bytes(pem, *private),
        CertificateAuthority.create("CA").certificate,
    ]
    session = {"key_id": "id", "key": base64.b64encode(os.urandom(32)).decode()}
    documents = session, {"keys": [session] * 2}, [session["key"]] * 2
    listed = [json.dumps(document).encode() for document in documents]

    def block(label, seeds):
        def read(data):
            body = base64.encodebytes(data)
            decode(b"-----BEGIN %s-----\n%s-----END %s-----\n" % (label, body, label), "pem")

        return Case(read, seeds, InputError)

    return {
        "json": _decoder(listed, format="json"),
        "pem": _decoder(files, format="pem"),
        "detected": _decoder([*listed, *files]),
        "private": block(b"PRIVATE KEY", [key.private_bytes(der, *private) for key in keys]),
        "public": block(
            b"PUBLIC KEY", [key.public_key().public_bytes(der, public) for key in keys]
        ),
    }


def results(lab):
    def written(command, **params):
        run = Results.start(command, lab.scratch / command)
        for scheme in ("classic", "hybrid"):
            cell = run.cell(command, scheme=scheme, mode="library", **params)
            cell.info |= {"profile": "default", "vault": "embedded", "emulator": "netem"}
            cell.info["measured_rtt_ms"] = 1.0
            for sample in (3.0, 4.0):
                cell.add(sample, server_cpu_ms=sample / 2)
        cell.fail("no answer")
        run.save()
        return run.path.read_bytes()

    def tool(module, *words):
        parser = argparse.ArgumentParser()
        module.add_options(parser)
        args = parser.parse_args(map(str, words))

        def read(data):
            lab.write("input", data)
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                module.main(args)

        return Case(read, seeds, BenchError)

    seeds = [written("run"), written("network", **Conditions(rtt_ms=1).params)]
    file, out = lab.scratch / "input", lab.scratch / "out"
    # Drawing is a hundred times slower than all the rest.
    lab.patch(figures, "render", lambda plot, kind: b"")
    lab.patch(terminal, "show", lambda sections: None)
    return {
        "load": Case(lambda data: Results.load(lab.write("input", data)), seeds, BenchError),
        "page": tool(report, file, "-o", out),
        "figures": tool(report, file, "--json", "--csv", out, "--samples-csv", out),
        "compare": tool(compare, file, file),
    }


def options(_lab):
    """Command lines, a word to a line. They are only parsed, never run."""

    def case(parse, *seeds):
        def read(data):
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                # No word of a command line can hold a NUL.
                parse(text(data).replace("\0", "").split("\n"))

        return Case(read, [seed.replace(" ", "\n").encode() for seed in seeds], SystemExit)

    def bench(name):
        parser = argparse.ArgumentParser()
        experiments.module(name).add_options(parser)
        return partial(case, parser.parse_args)

    return {
        "ska": case(
            ska.cli._parse,
            "session --home ~/h --peer bob --bits 128",
            "invite a b -o d --group g",
            "audit --json",
            "agent --listen [::1]:1",
        ),
        "entropy": case(entropy.cli._parse, "report a --key-size 32", "report --scheme a,b"),
        "network": bench("network")("--rtt 0,1.5 --loss 5 --rate 10 --scheme hybrid,classic"),
        "multiuser": bench("multiuser")("-n 5,25 --runs 3"),
        "tls": bench("tls")("--group X25519 --sig p256 --size 0,1.5KiB,2MB --pad 1"),
    }
