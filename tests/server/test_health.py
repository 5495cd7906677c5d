"""Health gives the true cause, on both ports."""

from pathlib import Path

import pytest

from ska.server.throwaway import SERVE, ServerProcess
from tests.harness.services import Cosmian, wait_for
from tests.server.support import monitor, tls_client, wait_for_metric, workers


def health(site):
    """Return the HTTP status, the status in words, and the problems."""
    wait_for_metric(site, 1, "ska_workers")
    with tls_client(site) as client:
        answers = client.get("/health"), monitor(site, "/health")
    [(code, status)] = {(answer.status_code, answer.json()["status"]) for answer in answers}
    wait_for_metric(site, 1, "ska_health", status)
    return code, status, " ".join(answers[0].json().get("problems", ()))


OK = 200, "ok", ""


@pytest.mark.parametrize("kind", ["embedded-sqlite", "cosmian-postgres"])
@pytest.mark.parametrize("table", ["wrap_keys", "storage_keys"])
def test_a_vault_that_lacks_a_current_key_fails(metered, kind, table):
    site = metered(kind).start()
    assert health(site) == OK
    site.directory.vault.destroy(site.query(f"SELECT handle FROM {table}")[-1][0])
    code, _, problems = health(site)
    assert code == 503
    assert "lacks a key" in problems or "Item_Not_Found" in problems


def test_damaged_rows_and_a_lost_store_show(metered):
    site = metered().start()
    site.execute("UPDATE wrap_keys SET handle = 'x' WHERE kem = 'X25519'")
    _, status, problems = health(site)
    assert (status, "damaged" in problems) == ("degraded", True)
    site.execute("UPDATE storage_keys SET handle = 'x'")
    assert health(site)[:2] == (503, "failing")
    site.lose_store()
    assert "No such file" in health(site)[2]


def test_a_kms_that_is_away_degrades_the_node(metered, tmp_path):
    with Cosmian(tmp_path) as kms:
        site = metered(kms=kms.config).start()
    code, status, problems = health(site)
    assert (code, status, "out of reach" in problems) == (200, "degraded", True)


def test_the_metrics_port_fails_while_no_worker_serves(metered):
    site = metered().start()
    assert health(site) == OK
    workers(site.nodes[0])[0].suspend()
    wait_for(lambda: "no worker" in monitor(site, "/health").text, "health to fail")
    assert monitor(site, "/health").status_code == 503


def test_a_full_disk_fails_until_there_is_room(metered):
    site = metered()
    site.server.close()
    # The node's store is on a small disk in a mount namespace that ends with it.
    script = """
        cp -a "$0" "$0.saved" && mount -t tmpfs -o size=4m ska "$0" && cp -a "$0.saved/." "$0" &&
        exec "$@"
    """
    store = site.path / "store"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, store, *SERVE]
    with ServerProcess(site.path, site.urls[0], "--workers", "1", command=command) as node:
        assert health(site) == OK
        filler = Path(f"/proc/{node.pid}/root{store}/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(4 << 20))
        code, _, problems = health(site)
        assert (code, "No space left" in problems) == (503, True)
        filler.unlink()
        assert health(site) == OK
