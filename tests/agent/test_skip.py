import pytest


def skip(agent):
    """This client makes one request."""
    library = pytest.importorskip("skip_qkd.skip_qkd", reason="run .ci/setup.d/agent.sh")
    paths = (str(agent.bundle / name) for name in ("ca.pem", "cert.pem", "key.pem"))
    return library.SkipQKDClient(f"localhost:{agent.port}", "any-id", library.MTLSConfig(*paths))


@pytest.mark.parametrize(("size", "digits"), [(None, 64), (128, 32), (512, 128)])
def test_skip_qkd_gets_a_key_once(site, size, digits):
    alice, bob = (skip(agent).capabilities()["localSystemID"] for agent in (site.alice, site.bob))
    issued = skip(site.alice).request_key(bob, size)

    assert skip(site.bob).fetch_key_by_id(issued["keyId"].upper(), alice) == issued
    assert (len(bytes.fromhex(issued["keyId"])), len(issued["key"])) == (16, digits)
    with pytest.raises(RuntimeError, match="400"):
        skip(site.bob).fetch_key_by_id(issued["keyId"], alice)
    capabilities = skip(site.alice).capabilities()
    assert capabilities["key"] is capabilities["entropy"] is True
    assert "bob" in capabilities["remoteSystemID"]


@pytest.mark.parametrize(("asked", "given"), [(None, 256), (100, 104), (4096, 4096)])
def test_skip_qkd_gets_entropy(site, asked, given):
    first, second = (skip(site.alice).entropy(asked) for _ in range(2))
    assert first["minentropy"] == 4 * len(first["randomStr"]) == given
    assert first != second


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/key", 400),
        ("GET", "/key?remoteSystemID=nobody", 400),
        ("GET", "/key?remoteSystemID=bob&size=7", 400),
        ("GET", "/key?remoteSystemID=bob&size=1016", 400),
        ("GET", "/key/zz?remoteSystemID=bob", 400),
        ("GET", "/entropy?minentropy=0", 400),
        ("GET", "/entropy?minentropy=99999999999", 400),
        ("GET", "/keys", 404),
        ("GET", "/", 404),
        ("POST", "/key?remoteSystemID=bob", 405),
        ("HEAD", "/key?remoteSystemID=bob", 405),
    ],
)
def test_a_bad_request_gets_its_status_and_consumes_no_key(alice, method, path, status):
    before = alice.get("/api/v1/keys/bob/status").json()
    assert alice.request(method, path).status_code == status
    assert alice.get("/api/v1/keys/bob/status").json() == before
