"""Stand-ins send the real algorithm's bytes and do its work."""

from dataclasses import replace

import pytest

from bench.tls import stand_ins
from bench.tls.contenders import Contender
from bench.tls.library import Library
from bench.tls.rig import Rig
from bench.tls.stand_ins import STAND_IN_GROUPS, STAND_IN_SIGNATURES
from tests.bench_tls.support import certified, handshake
from tests.harness.services import require_liboqs


@pytest.fixture(scope="module")
def oqs():
    return require_liboqs()


@pytest.fixture(scope="module")
def library():
    return Library()


@pytest.mark.parametrize(
    "real",
    [
        Contender("MLKEM768", "mldsa65"),
        Contender("MLKEM512", "mldsa44", mutual=True),
        Contender("MLKEM1024", "mldsa87-cached", mutual=True),
        Contender("MLKEM768", "sphincs128f", intermediate=False),
    ],
    ids=str,
)
def test_a_stand_in_sends_what_openssl_sends_for_the_real_thing(library, real):
    imitated = replace(real, group_stands_in=True, sig_stands_in=True)
    ours, theirs = (handshake(*certified(library, each))[2] for each in (imitated, real))
    # The real one has longer object identifiers and more TLS records.
    assert 0.99 < ours / theirs <= 1


def test_each_end_does_the_work_of_the_real_algorithms(library, oqs, monkeypatch):
    done = []

    def counted(kind, name):
        original = getattr(kind, name)

        def method(*arguments):
            done.append((name, result := original(*arguments)))
            return result

        monkeypatch.setattr(kind, name, method)

    for name in "generate_keypair", "encap_secret", "decap_secret":
        counted(oqs.KeyEncapsulation, name)
    for name in "sign", "verify":
        counted(oqs.Signature, name)
    for cached in stand_ins._kem, stand_ins._signer:
        monkeypatch.setattr(stand_ins, cached.__name__, cached.__wrapped__)
    contender = Contender("p256_mlkem512", "falcon512", True, 0, True, True, True)
    ends = certified(library, contender)
    done.clear()
    handshake(*ends)
    assert [name for name, _ in done] == [
        *("generate_keypair", "encap_secret", "sign", "decap_secret"),
        *(["verify"] * 3 + ["sign"] + ["verify"] * 3),
    ]
    assert all(result for _, result in done)


def test_the_tables_have_the_sizes_of_liboqs(oqs):
    checked = 0
    for table, kind, output, carried in (
        (STAND_IN_GROUPS, oqs.KeyEncapsulation, "length_ciphertext", {"X25519": (32, 32)}),
        (STAND_IN_SIGNATURES, oqs.Signature, "length_signature", {"ed25519": (32, 64)}),
    ):
        for stand_in in table.values():
            if name := stand_ins.mechanism(stand_in):
                details, (key, sent) = kind(name).details, carried.get(stand_in.carrier, (0, 0))
                assert details["length_public_key"] == stand_in.key_bytes + key
                assert details[output] == stand_in.output_bytes + sent
                checked += 1
    assert checked >= 22


@pytest.mark.usefixtures("oqs")
def test_only_what_openssl_lacks_stands_in():
    with Rig() as rig:
        assert rig.support(Contender("MLKEM512", "falcon512-cached")) == {
            "MLKEM512": "real",
            "falcon512": "stand-in",
        }
        extinct = Contender("p256_lightsaber", "rainbow1a")
        assert set(rig.support(extinct).values()) == {"size-only"}
        assert rig.connect(extinct)["handshake_bytes"] > 2 * 148_992
