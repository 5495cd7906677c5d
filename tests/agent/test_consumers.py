import os
import ssl

import httpx
import pytest

from tests.agent.support import client, context, home_of
from tests.harness.commands import refused, ska, ska_json

ENC = "/api/v1/keys/bob/enc_keys"


def test_revoking_ends_an_open_connection_and_no_other_consumer(site, alice, tmp_path):
    home = ("--home", site.homes["alice"])
    assert ska_json("consumer", "Router", *home, "-o", tmp_path / "a")["sae_id"] == "alice"
    assert (tmp_path / "a/key.pem").stat().st_mode & 0o077 == 0
    assert [row["name"] for row in ska_json("consumer", *home)] == ["router", "throwaway"]
    assert "already" in refused("consumer", "router", *home, "-o", tmp_path / "b")

    with client(site.alice, context(tmp_path / "a", tmp_path / "a")) as router:
        assert router.get(ENC).status_code == 200
        ska_json("consumer", "router", *home, "--revoke")
        # The name is free again, but the old certificate stays revoked.
        ska_json("consumer", "router", *home, "-o", tmp_path / "b")
        for path in (ENC, "/key?remoteSystemID=bob", "/metrics"):
            answer = router.get(path)
            assert answer.status_code == 401
            assert "revoked" in answer.json()["message"]
    assert alice.get(ENC).status_code == 200


@pytest.mark.parametrize("who", ["nobody", "bob's consumer", "the device itself"])
def test_a_stranger_fails_the_handshake(site, who):
    tls = context(site.alice.bundle, site.bob.bundle if who == "bob's consumer" else None)
    if who == "the device itself":
        tls.load_cert_chain(site.homes["alice"] / "state/tls.pem")
    with client(site.alice, tls) as stranger, pytest.raises(httpx.TransportError):
        stranger.get(ENC)


def test_tls_1_2_works(site):
    tls = context(site.alice.bundle, site.alice.bundle)
    tls.maximum_version = ssl.TLSVersion.TLSv1_2
    with client(site.alice, tls) as router:
        assert router.get("/health").json() == {"status": "ok"}


def test_existing_files_are_kept_and_no_consumer_is_made(site, tmp_path):
    home = ("--home", site.homes["bob"])
    (tmp_path / "key.pem").write_text("mine")
    assert "already exists" in refused("consumer", "app", *home, "-o", tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"key.pem": "mine"}
    assert "no consumer app" in refused("consumer", "app", *home, "--revoke")
    assert ska("consumer", "app", *home).returncode == 2


def test_root_leaves_the_agents_files_to_the_homes_owner(site, tmp_path):
    if os.geteuid():
        pytest.skip("giving files away needs root")
    home = home_of(site, "frank")
    os.chown(home, 65534, 65534)
    ska_json("consumer", "app", "--home", home, "-o", tmp_path / "app")
    assert {path.stat().st_uid for path in (home / "agent").iterdir()} == {65534}
