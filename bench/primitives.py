"""`bench primitives`: the speed and sizes of KEMs and signatures, one operation at a time."""

import argparse
import itertools
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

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

from bench import options, plots, progress, stats, view
from bench.errors import UsageError
from bench.results import Cell
from bench.session import Session
from bench.tls.stand_ins import STAND_IN_GROUPS, STAND_IN_SIGNATURES
from ska import liboqs
from ska.errors import SkaError
from ska_kit import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OPERATIONS = {"kem": ("keygen", "encapsulate", "decapsulate"), "sig": ("keygen", "sign", "verify")}
# Without --runs, an operation repeats until it has had its time, within these bounds.
USUAL_SECONDS, MIN_RUNS, MAX_RUNS = 0.1, 3, 200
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


class Effort(NamedTuple):
    """How much this process times each operation."""

    least: int
    most: int
    seconds: float
    """After the least number of samples, it stops once this long has passed."""
    sample_seconds: float = 0
    """A sample is the mean of the calls that fill this long, and of at least one."""

    @classmethod
    def of(cls, args: argparse.Namespace, session: Session) -> Self:
        if args.runs:
            runs = len(session.share(args.runs))
            return cls(runs, runs, 0, (args.seconds or 0) / args.runs)
        seconds = (args.seconds or USUAL_SECONDS) / args.replicates
        least, most = (math.ceil(runs / args.replicates) for runs in (MIN_RUNS, MAX_RUNS))
        return cls(least, most, seconds, seconds / most if args.seconds else 0)


def _repeat(
    samples: list[float], effort: Effort, operation: Callable[..., Any], inputs: Iterator[Any]
) -> Iterator[tuple[Any, Any]]:
    """Time `operation` on `inputs` into `samples`, and yield each call's inputs and output."""
    # The first call warms up.
    yield (arguments := next(inputs)), operation(*arguments)
    total = 0.0
    while len(samples) < (effort.most if total < effort.seconds else effort.least):
        calls, elapsed = 0, 0.0
        while not calls or elapsed < effort.sample_seconds:
            arguments = next(inputs)
            start = time.perf_counter()
            output = operation(*arguments)
            calls, elapsed = calls + 1, elapsed + time.perf_counter() - start
            yield arguments, output
        samples.append(1000 * elapsed / calls)
        total += elapsed


def open_cells(algorithm: Algorithm, session: Session) -> list[Cell]:
    identity = {"library": algorithm.library, "kind": algorithm.kind, "algorithm": algorithm.name}
    return [
        session.cell("primitives", **identity, operation=operation)
        for operation in OPERATIONS[algorithm.kind]
    ]


def measure(algorithm: Algorithm, effort: Effort, cells: Sequence[Cell]) -> None:
    """Time the three operations. A wrong secret or a refused signature is a failure."""
    done: list[list[float]] = []

    def repeated(operation: Callable[..., Any], inputs: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
        samples: list[float] = []
        yield from _repeat(samples, effort, operation, inputs)
        done.append(samples)

    try:
        ((_, key),) = deque(repeated(algorithm.generate, itertools.repeat(())), 1)
        public = algorithm.public(key)
        # What the third operation is given, of which the second's output is one, and must return.
        if algorithm.kind == "kem":
            made = deque(repeated(algorithm.produce, itertools.repeat((public,))), MAX_RUNS)
            items = [((key, sent), secret) for _, (sent, secret) in made]
        else:
            messages = ((key, os.urandom(MESSAGE_BYTES)) for _ in itertools.count())
            made = deque(repeated(algorithm.produce, messages), MAX_RUNS)
            items = [((public, sent, message), None) for (_, message), sent in made]
        checked = repeated(algorithm.consume, (given for given, _ in itertools.cycle(items)))
        for (_, output), (_, expected) in zip(checked, itertools.cycle(items)):
            if output != expected:
                raise RuntimeError("the two ends hold different secrets")
    except (InvalidSignature, UnsupportedAlgorithm, RuntimeError) as error:
        cells[len(done)].fail(str(error) or "a good signature was refused")
    else:
        public_bytes, private_bytes = algorithm.key_bytes(key)
        sent_name = "ciphertext_bytes" if algorithm.kind == "kem" else "signature_bytes"
        longest = max(len(given[1]) for given, _ in items)
        for cell in cells:
            cell.info |= {"public_key_bytes": public_bytes, "private_key_bytes": private_bytes}
            cell.info[sent_name] = max(longest, cell.info.get(sent_name, 0))
    for cell, samples in zip(cells, done, strict=False):
        for sample in samples:
            cell.add(sample)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--filter",
        type=options.list_of(str),
        metavar="LIST",
        help="only algorithms whose name or library contains one of these, such as ml-kem,falcon",
    )
    parser.add_argument(
        "--seconds",
        type=options.number(float, 0.01, 3600),
        metavar="S",
        help="time each operation for this long; a sample is then the mean of many calls",
    )
    options.add_runs(parser, default=None)


def _folded(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _known() -> tuple[list[Algorithm], str | None]:
    """Every algorithm at hand, and why those of liboqs are not, if they are not."""
    try:
        return [*_from_cryptography(), *_from_liboqs(liboqs.load())], None
    except SkaError as error:
        return list(_from_cryptography()), str(error)


def _matches(word: str, algorithm: Algorithm) -> bool:
    return _folded(word) in _folded(algorithm.name) or word.lower() == algorithm.library


def check(sweeps: Sequence[argparse.Namespace]) -> None:
    known, missing = _known()
    # Which of these a liboqs has depends on its release, so a study must run without them.
    optional = [
        n for each in (STAND_IN_GROUPS | STAND_IN_SIGNATURES).values() for n in each.mechanisms
    ]
    for words in (args.filter or [] for args in sweeps):
        absent = [w for w in words if not (_folded(w) and any(_matches(w, a) for a in known))]
        for word in absent:
            if absent == words or not any(_folded(word) in _folded(n) for n in optional):
                usable = ", ".join(dict.fromkeys(algorithm.name for algorithm in known))
                more = f". There may be more, but {missing}" if missing else ""
                raise UsageError(f"no algorithm matches {word!r}; use {usable}{more}")
            progress.note(f"Not measured: {word}, as no liboqs that has it is installed")
    if missing:
        progress.note(_without_liboqs(missing))


def run(args: argparse.Namespace, session: Session) -> None:
    (known, missing), effort = _known(), Effort.of(args, session)
    if not missing:
        session.machine["versions"]["liboqs"] = liboqs.load().oqs_version()
    # An algorithm takes one turn in each replicate, under its first cell.
    firsts: list[Cell] = []
    turns: dict[int, Callable[[], None]] = {}
    for algorithm in known:
        if not args.filter or any(_matches(word, algorithm) for word in args.filter):
            cells = open_cells(algorithm, session)
            firsts.append(cells[0])
            turns[id(cells[0])] = partial(measure, algorithm, effort, cells)
            for cell in cells:
                cell.info |= {"liboqs_missing": missing} if missing else {}
    session.measure(firsts, lambda cell: turns[id(cell)](), args.replicates, "algorithms")


def _without_liboqs(reason: str) -> str:
    return f"Not measured: Falcon, SPHINCS+, FrodoKEM, McEliece and the rest of liboqs, as {reason}"


def _microseconds(cell: Cell) -> stats.Estimate:
    return stats.Estimate(*(1000 * value for value in stats.median(cell.samples_ms)))


def _draw_times(rows: dict[str, list[Cell]], figure: Figure) -> None:
    series: dict[str, dict[str, stats.Estimate]] = {}
    for name, cells in rows.items():
        for cell in cells:
            series.setdefault(cell.params["operation"], {})[name] = _microseconds(cell)
    plots.points(figure.add_subplot(), series, "Median time of a call (µs)", log=True)
    plots.share_legend(figure)


def _draw_sizes(rows: dict[str, list[Cell]], sent: str, figure: Figure) -> None:
    series = {
        size.removesuffix("_bytes").replace("_", " "): {
            name: stats.Estimate(cells[0].info[size])
            for name, cells in rows.items()
            if size in cells[0].info
        }
        for size in ("public_key_bytes", sent)
    }
    plots.points(figure.add_subplot(), series, "Size (bytes)", log=True)
    plots.share_legend(figure)


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    for family in *OPERATIONS.values(), ("public key", "ciphertext"), ("public key", "signature"):
        figures.reserve(*family)
    return list(map(_section, view.group(cells, lambda cell: cell.params.get("sweep")).values()))


def _section(cells: Sequence[Cell]) -> view.Section:
    sweep = cells[0].params.get("sweep")
    section = view.Section(
        "Primitives" if sweep in (None, "primitives") else f"Primitives: {sweep}",
        "Each operation is timed alone, as one call from Python, after a warm-up. Every "
        "decapsulation must give the encapsulated secret, and every signature must verify. "
        f"Messages have {MESSAGE_BYTES} bytes. Sizes are the largest seen.",
    )
    for kind, own in view.group(cells, lambda cell: cell.params["kind"]).items():
        title, sent = ("KEMs", "ciphertext") if kind == "kem" else ("Signatures", "signature")
        sizes = "public_key_bytes", "private_key_bytes", f"{sent}_bytes"
        rows: dict[str, list[Cell]] = view.group(
            own, lambda cell: view.name("{algorithm} ({library})".format(**cell.params), cell)
        )
        table = []
        for name, trio in rows.items():
            times = [view.interval(_microseconds(cell)) for cell in trio]
            times += [view.MISSING] * (3 - len(trio))
            counts = (trio[0].info.get(size) for size in sizes)
            table.append([name, *times, *(f"{n:,}" if n else view.MISSING for n in counts)])
        headers = ["Algorithm", *(f"{operation.title()} µs" for operation in OPERATIONS[kind])]
        headers += ["Public key B", "Private key B", f"{sent.title()} B"]
        section.tables.append(view.Table(f"{title}: medians [95% CI] and sizes", headers, table))
        caption, draw = f"{title}: times, with 95% intervals.", partial(_draw_times, rows)
        section.plots.append(view.Plot(f"primitives-{kind}", caption, draw))
        draw = partial(_draw_sizes, rows, sizes[2])
        section.plots.append(view.Plot(f"primitives-{kind}-sizes", f"{title}: sizes.", draw))
    if reason := cells[0].info.get("liboqs_missing"):
        section.notes.append(_without_liboqs(reason))
    return section
