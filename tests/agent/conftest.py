import pytest

from ska.agent.throwaway import AgentProcess
from tests.agent.network import Network
from tests.agent.support import client, home_of
from tests.harness import Deployment


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """Shared by these tests: a key server, agents for alice and bob, and carol, who has none."""
    with Deployment(tmp_path_factory.mktemp("site"), nodes=1) as site:
        site.start()
        site.homes = {name: home_of(site, name) for name in ("alice", "bob", "carol")}
        site.alice = site.enter_context(AgentProcess(site.homes["alice"]))
        site.bob = site.enter_context(AgentProcess(site.homes["bob"]))
        yield site


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as made:
        yield made


@pytest.fixture
def alice(site):
    with client(site.alice) as http:
        yield http


@pytest.fixture
def bob(site):
    with client(site.bob) as http:
        yield http
