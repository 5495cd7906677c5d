import csv
import subprocess
import sys

import pytest

from bench import study
from bench.cli import main
from bench.tls.command import parse_size
from bench.tls.contenders import group_named, signature_named
from bench.tls.sweep import Sweep
from ska.common.addresses import free_port
from tests.harness.services import require_liboqs

PRESETS = [name for name, file in study.presets().items() if file.parts[-3] == "tls"]


def by_pair(document):
    return {(entry["group"], entry["sig"]): entry for entry in document["results"]}


def test_each_result_names_its_group_and_signature_and_ska_joins_the_table(bench):
    cells = by_pair(bench("tls --group x25519,ML-KEM-512 --sig mldsa44,p256 --mutual --runs 3", 2))
    assert set(cells) == {
        *((group, sig) for group in ("X25519", "MLKEM512") for sig in ("mldsa44", "p256")),
        ("X25519", "ska-psk"),
    }
    for entry in cells.values():
        assert (len(entry["samples_ms"]), entry["failures"], entry["stand_in"]) == (3, 0, None)
    keyed = cells["X25519", "ska-psk"]
    assert max(keyed["series"]["handshake_bytes"]) < 800
    for key, handshake in zip(keyed["series"]["ska_key_ms"], keyed["samples_ms"], strict=True):
        assert 0 < key < handshake


def test_the_contenders_that_could_beat_ska_run_by_default(bench):
    signatures = {sig for _, sig in by_pair(bench("tls --runs 1"))}
    assert signatures > {"mldsa65-cached", "mldsa65-resumed", "static-psk", "ska-psk"}


@pytest.mark.usefixtures("path")
def test_a_sweep_across_the_path_is_recorded_and_plotted(bench, tmp_path):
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
    assert plots == {"tls-median", "tls-last-byte", "tls-transfer", "tls-share"}


def test_a_stand_in_is_marked_in_every_table_plot_and_export(bench, tmp_path):
    require_liboqs()
    cells = by_pair(bench("tls --sig falcon512,sphincs128f,rainbow1a --no-ska --runs 1"))
    assert [cell["size_only"] for cell in cells.values()] == [False, False, True]
    outputs = {"--csv": "a.csv", "--samples-csv": "b.csv", "--svg": ".", "--latex": "."}
    words = [word for flag, name in outputs.items() for word in (flag, str(tmp_path / name))]
    assert main(["report", str(tmp_path / "results.json"), *words]) == 0
    for name in "a.csv", "b.csv":
        rows = csv.DictReader((tmp_path / name).read_text().splitlines())
        assert {row["sig"]: row["stand_in"] for row in rows} == {
            "falcon512": "falcon512 is its bytes, and its work done by liboqs",
            "sphincs128f": "",
            "rainbow1a": "rainbow1a is its bytes alone",
        }
    picture = (tmp_path / "tls-handshake.svg").read_text()
    assert "falcon512†" in picture
    assert "sphincs128f†" not in picture
    tables = [file.read_text() for file in tmp_path.glob("*.tex")]
    assert ["Stand-in: falcon512" in table for table in tables] == [True, True]


def test_concurrent_clients_give_handshakes_a_second(bench, tmp_path):
    results = bench("tls --sig p256 --no-ska --clients 1,3 --connections 4 --runs 2")["results"]
    assert [(each["clients"], len(each["samples_ms"])) for each in results] == [(1, 8), (3, 24)]
    assert all(len(each["series"]["handshakes_per_second"]) == 2 for each in results)
    assert main(["report", str(tmp_path / "results.json"), "--svg", str(tmp_path)]) == 0
    assert (tmp_path / "tls-rate.svg").exists()


@pytest.mark.usefixtures("path")
def test_two_hosts(path, tmp_path, bench):
    ticket = tmp_path / "ticket"
    serve = "tls", "--serve", f"{path.server_address}:{free_port()}", "--ticket", ticket
    with path.server.entered():
        far = subprocess.Popen([sys.executable, "-m", "bench", *serve], stderr=subprocess.PIPE)
    with far:
        try:
            assert b"Serving" in far.stderr.readline()
            with path.client.entered():
                words = "--sig mldsa44,p256-resumed --clients 2 --connections 2 --runs 2"
                results = bench(f"tls --ticket {ticket} {words}", replicates=2)["results"]
        finally:
            far.terminate()
    assert [each["sig"] for each in results] == ["mldsa44", "p256-resumed", "ska-psk"]
    for each in results:
        assert (each["server_host"], each["failures"]) == (path.server_address, 0)
        assert len(each["series"]["server_cpu_ms"]) == 8
        assert min(each["series"]["server_cpu_ms"]) > 0
    assert sum(path.wire_bytes()) > 8 * 10_000


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_says_how_long_it_will_take(preset, capsys):
    assert main(["study", "--preset", preset, "--dry-run"]) == 0
    assert "connections: this will take about" in capsys.readouterr().err
    assert study.read(study.presets()[preset], None, quick=True).replicates == 1


def sweeps(preset):
    plan = study.read(study.presets()[preset], "tls", quick=False)
    assert plan.study.differences
    return [(args.sweep, Sweep.of(args)) for args in plan.options()]


def test_tzinos_has_the_cells_of_the_thesis():
    found = [sweep for _, sweep in sweeps("tzinos")]
    assert {(*each.clients, each.runs * each.connections) for each in found} == {
        (8, 500),
        (1, 4000),
    }
    entrants = {one for each in found for one in each.contenders if one.sig != "ska-psk"}
    assert not any(one.intermediate for one in entrants)
    # Three families at three levels, plain and hybrid, and P-256; three signatures likewise.
    assert len({one.group for one in entrants if one.sig == "p256"}) == 3 * 3 * 2 + 1
    assert len({one.sig for one in entrants if one.group == "p256_mlkem512"}) == 3 * 2 + 1


def test_tadepalli_has_the_cells_of_the_paper():
    networks = {}
    for name, sweep in sweeps("tadepalli"):
        networks.setdefault(name, []).extend((n.rtt_ms, n.loss_pct) for n in sweep.networks)
        assert [one.sig for one in sweep.contenders if one.group == "p384_mlkem768"] == [
            *("mldsa65", "falcon512", "sphincs128f")
        ]
    assert networks == {
        "networks": [(0, 0), (100, 1.5), (200, 2.5)],
        "size": [(200, 2.5)],
        "latency": [(rtt, 2.5) for rtt in range(0, 401, 50)],
        "loss": [(200, half / 2) for half in range(11)],
    }


def test_an_option_replaces_its_half_of_a_presets_contenders(capsys):
    words = "tls --preset kampanakis --quick --dry-run --no-ska --sig p256"
    assert main(words.split()) == 0
    assert "12 cells" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--group kyber768", "unsupported group 'kyber768'; use X25519, P-256, "),
        ("--sig rainbow", "unsupported signature 'rainbow'; use rsa2048, p256, "),
        ("--group X25519:P-256", "is not the name of an algorithm"),
        ("--sig ska-psk-resumed", "has no certificates to leave out"),
        ("--contender X25519", "is not GROUP/SIG"),
        ("--size 2XB", "is not a size"),
        ("--size 1001GB", "is not a size up to"),
        ("--pad 101", "from 0 to 100"),
        ("--sig mldsa87 --pad 90 --no-ska", "use --pad 87 or less"),
        ("--provider oqsprovider", "with --openssl"),
        ("--openssl /nowhere", "holds no shared libssl"),
        ("--ticket t --rtt 5", "joined by a real network"),
    ],
)
def test_bad_options_get_a_remedy(arguments, message, capsys):
    assert main(["tls", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("1500", 1500), ("50KiB", 51200), ("2 MB", 2_000_000), ("1.5g", 1_500_000_000)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_names_are_taken_as_standards_spell_them():
    groups = {"secp256r1": "P-256", "p256": "P-256", "ML-KEM-768": "MLKEM768", "hqc1": "hqc1"}
    assert {name: group_named(name) for name in groups} == groups
    signatures = {
        "ML-DSA-65": "mldsa65",
        "ML-DSA-65-Resumed": "mldsa65-resumed",
        "SPHINCS+-128s": "sphincs128s",
        "SLH-DSA-SHA2-128f": "sphincs128f",
        "slhdsa192s": "sphincs192s",
        "RSA-2048": "rsa2048",
        "psk": "ska-psk",
    }
    assert {name: signature_named(name) for name in signatures} == signatures
