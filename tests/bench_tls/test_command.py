import pytest

from bench.cli import main
from bench.tls.command import parse_size
from bench.tls.contenders import group_named, signature_named
from bench.tls.studies import STUDIES


def test_each_result_names_its_group_and_signature_and_ska_joins_the_table(bench):
    results = bench("tls --group x25519,ML-KEM-512 --sig mldsa44,falcon512 --mutual --runs 3")
    cells = {(entry["group"], entry["sig"]): entry for entry in results["results"]}
    assert set(cells) == {
        *((group, sig) for group in ("X25519", "MLKEM512") for sig in ("mldsa44", "falcon512")),
        ("X25519", "ska-psk"),
    }
    for (_, sig), entry in cells.items():
        assert (len(entry["samples_ms"]), entry["failures"]) == (3, 0)
        assert entry["size_only"] == (sig == "falcon512")
    keyed = cells["X25519", "ska-psk"]
    assert max(keyed["series"]["handshake_bytes"]) < 800
    for key, handshake in zip(keyed["series"]["ska_key_ms"], keyed["samples_ms"], strict=True):
        assert 0 < key < handshake


@pytest.mark.usefixtures("link")
def test_a_sweep_across_the_link_is_recorded_and_plotted(bench, tmp_path):
    results = bench("tls --sig p256 --rtt 100 --initcwnd 20 --size 0,10KiB --runs 2")["results"]
    assert [(entry["sig"], entry["size_bytes"]) for entry in results] == [
        (sig, size) for size in (0, 10240) for sig in ("p256", "ska-psk")
    ]
    for entry in results:
        assert (entry["rtt_ms"], entry["initcwnd"], entry["failures"]) == (100, 20, 0)
        assert entry["emulator"] in ("netem", "tun-relay")
        assert min(entry["samples_ms"]) >= 199
    assert main(["report", str(tmp_path / "results.json"), "--svg", str(tmp_path)]) == 0
    plots = {path.stem for path in tmp_path.glob("*.svg")}
    assert plots == {"tls-median", "tls-last-byte", "tls-share"}


def test_the_table_labels_size_only_rows(tmp_path, capsys):
    output = str(tmp_path / "results.json")
    assert main(["tls", "--sig", "falcon512", "--no-ska", "--runs", "1", "-o", output]) == 0
    assert "X25519MLKEM768 / falcon512 (stand-in)" in capsys.readouterr().out
    assert main(["report", output, "--svg", str(tmp_path)]) == 0
    assert (tmp_path / "tls-handshake.svg").exists()


@pytest.mark.parametrize("study", STUDIES)
def test_a_preset_says_how_long_it_will_take(study, capsys):
    assert main(["tls", "--preset", study, "--dry-run"]) == 0
    assert capsys.readouterr().err.rstrip().endswith(("minutes", "hours"))
    assert main(["tls", "--preset", study, "--quick", "--dry-run"]) == 0
    assert capsys.readouterr().err.rstrip().endswith(("seconds", "about 2 minutes"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--group kyber768", "unsupported group 'kyber768'; use X25519, P-256, "),
        ("--sig rainbow", "unsupported signature 'rainbow'; use rsa2048, p256, "),
        ("--size 2XB", "is not a size"),
        ("--size 1001GB", "is not a size up to"),
        ("--pad 101", "from 0 to 100"),
        ("--sig mldsa87 --pad 90 --no-ska", "use --pad 87 or less"),
        ("--quick", "needs a --preset: tzinos, "),
        ("--preset tzinos --rtt 5", "--preset sets --rtt itself"),
    ],
)
def test_bad_options_get_a_remedy(arguments, message, capsys):
    try:
        status = main(["tls", *arguments.split()])
    except SystemExit as exit:
        status = exit.code
    assert status == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("1500", 1500), ("50KiB", 51200), ("2 MB", 2_000_000), ("1.5g", 1_500_000_000)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_names_are_taken_as_standards_spell_them():
    assert [group_named(n) for n in ("secp256r1", "p256", "ML-KEM-768")] == [
        "P-256",
        "P-256",
        "MLKEM768",
    ]
    assert [signature_named(n) for n in ("ML-DSA-65", "SPHINCS+-128s", "RSA-2048")] == [
        "mldsa65",
        "sphincs128s",
        "rsa2048",
    ]
