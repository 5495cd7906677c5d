"""A user's own OpenSSL: conda-forge's, which `.ci/setup.d/tls.sh` installs."""

import subprocess

import pytest

from bench.errors import UsageError
from bench.tls.chains import SLH_DSA_ROOTS
from bench.tls.contenders import SIGNATURES, SKA_PSK, Contender
from bench.tls.library import Library, find_libssl
from bench.tls.rig import Rig
from bench.tls.workers import OpenSsl
from tests.harness.services import CACHE

# Its libraries have the same file names as Debian's OpenSSL 3.0, which Python has loaded.
PREFIX = CACHE / "openssl-3.6"


@pytest.fixture(scope="module")
def libssl():
    if not PREFIX.exists():
        pytest.skip(f"{PREFIX} is missing; .ci/setup.d/tls.sh installs it")
    return find_libssl(PREFIX)


@pytest.fixture(scope="module")
def rig(libssl):
    with Rig(openssl=OpenSsl(libssl, ("legacy",))) as rig:
        yield rig


@pytest.mark.parametrize(
    ("contender", "least"),
    [
        (Contender("X25519MLKEM768", "mldsa65", mutual=True), 31_000),
        (Contender("X25519MLKEM768", "mldsa65-resumed", mutual=True), 2800),
        (Contender("P-256", "rsa2048-cached"), 1400),
        (Contender("X25519", SKA_PSK), 600),
        # Names that bench has never heard of, as a provider's are.
        (Contender("x448", "ed448"), 1400),
    ],
    ids=str,
)
def test_both_ends_run_on_it(rig, contender, least):
    assert least < rig.connect(contender)["handshake_bytes"] < least + 500
    assert all(version.startswith("OpenSSL 3.6") for version in rig.versions.values())
    assert not Library().version.startswith("OpenSSL 3.6")


def test_what_it_lacks_becomes_a_stand_in(rig):
    contender = Contender("X25519", "sphincs128f")
    assert rig.support(contender)["sphincs128f"] != "real"
    assert rig.connect(contender)["handshake_bytes"] > 3 * 17088


def test_a_provider_that_does_not_load_is_named(libssl, tmp_path):
    missing = OpenSsl(libssl, (str(tmp_path / "absent.so"),))
    with Rig(openssl=missing) as rig, pytest.raises(UsageError, match=r"provider .*absent\.so"):
        rig.connect(Contender("X25519", "p256"))


def test_a_folder_without_a_usable_library_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no shared libssl"):
        find_libssl(tmp_path)
    (tmp_path / "libssl.so").write_text("not a library")
    broken = OpenSsl(find_libssl(tmp_path))
    with Rig(openssl=broken) as rig, pytest.raises(UsageError, match=r"cannot use .*libssl\.so"):
        rig.connect(Contender("X25519", "p256"))


@pytest.mark.usefixtures("libssl")
@pytest.mark.parametrize(("name", "root"), SLH_DSA_ROOTS.items())
def test_each_slh_dsa_root_is_that_of_the_zero_seeds(name, root):
    seeds = "0" * 3 * len(root)
    command = "genpkey", "-algorithm", SIGNATURES[name].algorithm, "-pkeyopt", f"hexseed:{seeds}"
    key = subprocess.check_output([PREFIX / "bin/openssl", *command, "-outform", "DER"])
    assert key.hex().endswith(seeds + root)
