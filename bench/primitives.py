"""`bench primitives`: the speed and sizes of KEMs and signatures, one operation at a time."""

import argparse
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import (
    ec,
    ed448,
    ed25519,
    mldsa,
    mlkem,
    padding,
    rsa,
    x448,
    x25519,
)
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.hazmat.primitives.serialization import PublicFormat as Format

from bench import options, progress, stats, view
from bench.errors import UsageError
from bench.results import Cell, Results
from ska import liboqs
from ska.errors import SkaError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OPERATIONS = {"kem": ("keygen", "encapsulate", "decapsulate"), "sig": ("keygen", "sign", "verify")}
# Without --runs, an operation repeats until it has had its time, within these bounds.
BUDGET_SECONDS, MIN_RUNS, MAX_RUNS = 0.1, 3, 200
MESSAGE_BYTES = 64


@dataclass(frozen=True)
class Algorithm:
    """A KEM or a signature, as three operations on a key.

    For a KEM, `produce(public)` returns (ciphertext, secret), and `consume(private, ciphertext)`
    returns the secret. For a signature, `produce(private, message)` returns the signature, and
    `consume(public, signature, message)` raises InvalidSignature unless it is good.
    """

    library: str
    kind: str
    name: str
    generate: Callable[[], Any]
    produce: Callable[..., Any]
    consume: Callable[..., Any]
    public: Callable[[Any], Any]
    key_bytes: Callable[[Any], tuple[int, int]]
    """The sizes of a private key's public and private halves."""


def _public_bytes(key: Any) -> bytes:
    if isinstance(key, rsa.RSAPublicKey):
        return key.public_bytes(Encoding.DER, Format.PKCS1)
    if isinstance(key, ec.EllipticCurvePublicKey):
        return key.public_bytes(Encoding.X962, Format.UncompressedPoint)
    return bytes(key.public_bytes_raw())


def _key_bytes(key: Any) -> tuple[int, int]:
    if isinstance(key, rsa.RSAPrivateKey):
        size = len(
            key.private_bytes(Encoding.DER, PrivateFormat.TraditionalOpenSSL, NoEncryption())
        )
    elif isinstance(key, ec.EllipticCurvePrivateKey):
        size = (key.key_size + 7) // 8
    else:
        size = len(key.private_bytes_raw())
    return len(_public_bytes(key.public_key())), size


def _pyca(
    kind: str,
    name: str,
    generate: Callable[[], Any],
    produce: Callable[..., Any],
    consume: Callable[..., Any],
) -> Algorithm:
    return Algorithm(
        "cryptography", kind, name, generate, produce, consume, lambda k: k.public_key(), _key_bytes
    )


def _diffie_hellman(
    name: str, generate: Callable[[], Any], load: Callable[[bytes], Any], *mode: Any
) -> Algorithm:
    """Diffie-Hellman as TLS uses it: the ciphertext is an ephemeral public key."""

    def encapsulate(public: Any) -> tuple[bytes, bytes]:
        ephemeral = generate()
        return _public_bytes(ephemeral.public_key()), ephemeral.exchange(*mode, public)

    return _pyca("kem", name, generate, encapsulate, lambda k, ct: k.exchange(*mode, load(ct)))


def _signature(name: str, generate: Callable[[], Any], *mode: Any) -> Algorithm:
    return _pyca(
        "sig",
        name,
        generate,
        lambda key, message: key.sign(message, *mode),
        lambda public, signature, message: public.verify(signature, message, *mode),
    )


def _from_cryptography() -> Iterator[Algorithm]:
    for name, kem in ("768", mlkem.MLKEM768PrivateKey), ("1024", mlkem.MLKEM1024PrivateKey):
        yield _pyca(
            "kem",
            f"ML-KEM-{name}",
            kem.generate,
            lambda public: public.encapsulate()[::-1],
            lambda key, ciphertext: key.decapsulate(ciphertext),
        )
    yield _diffie_hellman(
        "X25519", x25519.X25519PrivateKey.generate, x25519.X25519PublicKey.from_public_bytes
    )
    yield _diffie_hellman(
        "X448", x448.X448PrivateKey.generate, x448.X448PublicKey.from_public_bytes
    )
    yield _signature("ML-DSA-44", mldsa.MLDSA44PrivateKey.generate)
    yield _signature("ML-DSA-65", mldsa.MLDSA65PrivateKey.generate)
    yield _signature("ML-DSA-87", mldsa.MLDSA87PrivateKey.generate)
    yield _signature("Ed25519", ed25519.Ed25519PrivateKey.generate)
    yield _signature("Ed448", ed448.Ed448PrivateKey.generate)

    sha256 = hashes.SHA256()
    curves = ec.SECP256R1(), ec.SECP384R1(), ec.SECP521R1()
    for curve, digest in zip(curves, (sha256, hashes.SHA384(), hashes.SHA512()), strict=True):
        on_curve = partial(ec.generate_private_key, curve)
        load = partial(ec.EllipticCurvePublicKey.from_encoded_point, curve)
        yield _diffie_hellman(f"ECDH-P-{curve.key_size}", on_curve, load, ec.ECDH())
        yield _signature(f"ECDSA-P-{curve.key_size}", on_curve, ec.ECDSA(digest))

    oaep = padding.OAEP(padding.MGF1(sha256), sha256, None)
    pss = padding.PSS(padding.MGF1(sha256), padding.PSS.DIGEST_LENGTH)

    def transport(public: rsa.RSAPublicKey) -> tuple[bytes, bytes]:
        secret = os.urandom(32)
        return public.encrypt(secret, oaep), secret

    for bits in 2048, 3072:
        generate = partial(rsa.generate_private_key, 65537, bits)
        yield _pyca("kem", f"RSA-{bits}-OAEP", generate, transport, lambda k, c: k.decrypt(c, oaep))
        yield _signature(f"RSA-{bits}-PSS", generate, pss, sha256)


def _from_liboqs(oqs: ModuleType) -> Iterator[Algorithm]:
    """A key here is liboqs-python's object, which holds the private half, and the public bytes."""

    def generate(kind: Callable[[str], Any], name: str) -> tuple[Any, bytes]:
        holder = kind(name)
        return holder, holder.generate_keypair()

    def verify(key: Any, signature: bytes, message: bytes) -> None:
        if not key[0].verify(message, signature, key[1]):
            raise InvalidSignature

    algorithm = partial(
        Algorithm,
        "liboqs",
        public=lambda key: key,
        key_bytes=lambda key: (len(key[1]), len(key[0].export_secret_key())),
    )
    for name in oqs.get_enabled_kem_mechanisms():
        yield algorithm(
            "kem",
            name,
            partial(generate, oqs.KeyEncapsulation, name),
            lambda key: key[0].encap_secret(key[1]),
            lambda key, ciphertext: key[0].decap_secret(ciphertext),
        )
    for name in oqs.get_enabled_sig_mechanisms():
        yield algorithm(
            "sig",
            name,
            partial(generate, oqs.Signature, name),
            lambda key, message: key[0].sign(message),
            verify,
        )


def _repeat(
    cell: Cell, runs: int | None, operation: Callable[..., Any], inputs: Callable[[int], Any]
) -> Iterator[tuple[Any, Any]]:
    """Time `operation(*inputs(run))` into `cell`, and yield each run's inputs and output."""
    deadline = time.perf_counter() + BUDGET_SECONDS
    # Run -1 warms up.
    for index in range(-1, runs or MAX_RUNS):
        if not runs and index >= MIN_RUNS and time.perf_counter() > deadline:
            return
        arguments = inputs(index)
        start = time.perf_counter()
        output = operation(*arguments)
        elapsed = time.perf_counter() - start
        if index >= 0:
            cell.add(elapsed * 1000)
        yield arguments, output


def measure(algorithm: Algorithm, runs: int | None, results: Results) -> list[Cell]:
    """Time the three operations. A wrong secret or a refused signature is a failure."""
    identity = {"library": algorithm.library, "kind": algorithm.kind, "algorithm": algorithm.name}
    cells = [
        results.cell("primitives", **identity, operation=operation)
        for operation in OPERATIONS[algorithm.kind]
    ]
    current = cells[0]
    try:
        for _, generated in _repeat(current, runs, algorithm.generate, lambda _: ()):
            key = generated
        public, current = algorithm.public(key), cells[1]
        # Each item is the second operation's output, then what the third needs and should return.
        if algorithm.kind == "kem":
            made = _repeat(current, runs, algorithm.produce, lambda _: (public,))
            items = [(sent, (key, sent), secret) for _, (sent, secret) in made]
        else:
            made = _repeat(
                current, runs, algorithm.produce, lambda _: (key, os.urandom(MESSAGE_BYTES))
            )
            items = [(sent, (public, sent, message), None) for (_, message), sent in made]
        current = cells[2]
        checked = _repeat(current, runs, algorithm.consume, lambda run: items[run % len(items)][1])
        for run, (_, output) in enumerate(checked, -1):
            if output != items[run % len(items)][2]:
                raise RuntimeError("the two ends hold different secrets")
    except (InvalidSignature, UnsupportedAlgorithm, RuntimeError) as error:
        current.samples_ms.clear()
        current.fail(str(error) or "a good signature was refused")
        return cells
    public_bytes, private_bytes = algorithm.key_bytes(key)
    sent_name = "ciphertext_bytes" if algorithm.kind == "kem" else "signature_bytes"
    for cell in cells:
        cell.info |= {"public_key_bytes": public_bytes, "private_key_bytes": private_bytes}
        cell.info[sent_name] = max(len(sent) for sent, _, _ in items)
    return cells


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--filter",
        type=options.list_of(str),
        metavar="LIST",
        help="only algorithms whose name or library contains one of these, such as ml-kem,falcon",
    )
    options.add_runs(parser, default=None)


def _folded(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _select(known: list[Algorithm], filters: Sequence[str], missing: str | None) -> list[Algorithm]:
    def matches(word: str, algorithm: Algorithm) -> bool:
        return _folded(word) in _folded(algorithm.name) or word.lower() == algorithm.library

    for word in filters:
        if not _folded(word) or not any(matches(word, algorithm) for algorithm in known):
            usable = ", ".join(dict.fromkeys(algorithm.name for algorithm in known))
            more = f". There may be more, but {missing}" if missing else ""
            raise UsageError(f"no algorithm matches {word!r}; use {usable}{more}")
    return [each for each in known if not filters or any(matches(w, each) for w in filters)]


def run(args: argparse.Namespace, results: Results) -> None:
    known, missing = list(_from_cryptography()), None
    try:
        oqs = liboqs.load()
    except SkaError as error:
        missing = str(error)
    else:
        known += _from_liboqs(oqs)
        results.machine["versions"]["liboqs"] = oqs.oqs_version()
    chosen = _select(known, args.filter or [], missing)
    if missing:
        progress.note(_without_liboqs(missing))
    for algorithm in progress.track(chosen, "algorithms"):
        for cell in measure(algorithm, args.runs, results):
            if missing:
                cell.info["liboqs_missing"] = missing
        results.save()


def _without_liboqs(reason: str) -> str:
    return f"Not measured: Falcon, SPHINCS+, FrodoKEM, McEliece and the rest of liboqs, as {reason}"


def _microseconds(cell: Cell) -> stats.Estimate:
    return stats.Estimate(*(1000 * value for value in stats.median(cell.samples_ms)))


def _draw(rows: dict[str, list[Cell]], sent: str, figure: "Figure") -> None:
    figure.set_size_inches(11, 1.5 + 0.22 * len(rows))
    times, sizes = figure.subplots(1, 2, sharey=True)
    whole = {name: cells for name, cells in rows.items() if cells[0].info.get(sent)}
    for cells, marker in zip(zip(*whole.values(), strict=True), "os^", strict=False):
        values = [_microseconds(cell).value for cell in cells]
        times.plot(values, list(whole), marker, label=cells[0].params["operation"])
    for name, marker in ("public_key_bytes", "o"), (sent, "s"):
        label = name.removesuffix("_bytes").replace("_", " ")
        sizes.plot([c[0].info[name] for c in whole.values()], list(whole), marker, label=label)
    for axes, unit in (times, "Median (µs)"), (sizes, "Bytes"):
        axes.set(xscale="log", xlabel=unit, ylim=(len(whole), -1))
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    section = view.Section(
        "Primitives",
        "Each operation is timed alone, as one call from Python, after a warm-up. Every "
        "decapsulation must give the encapsulated secret, and every signature must verify. "
        f"Messages have {MESSAGE_BYTES} bytes. Sizes are the largest seen.",
    )
    for kind, own in view.group(cells, lambda cell: cell.params["kind"]).items():
        title, sent = ("KEMs", "ciphertext") if kind == "kem" else ("Signatures", "signature")
        sizes = "public_key_bytes", "private_key_bytes", f"{sent}_bytes"
        rows = view.group(own, lambda cell: "{algorithm} ({library})".format(**cell.params))
        table = []
        for name, trio in rows.items():
            times = [view.interval(_microseconds(cell)) for cell in trio]
            times += [view.MISSING] * (3 - len(trio))
            counts = (trio[0].info.get(size) for size in sizes)
            table.append([name, *times, *(f"{n:,}" if n else view.MISSING for n in counts)])
        headers = ["Algorithm", *(f"{operation.title()} µs" for operation in OPERATIONS[kind])]
        headers += ["Public key B", "Private key B", f"{sent.title()} B"]
        section.tables.append(view.Table(f"{title}: medians [95% CI] and sizes", headers, table))
        draw = partial(_draw, rows, sizes[2])
        section.plots.append(view.Plot(f"primitives-{kind}", f"{title}: time and size.", draw))
    if reason := cells[0].info.get("liboqs_missing"):
        section.notes.append(_without_liboqs(reason))
    return [section]
