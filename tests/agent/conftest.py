from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from ska.agent.throwaway import AgentProcess
from ska.server.throwaway import throwaway
from tests.agent.support import client, enrol


@pytest.fixture(scope="package")
def site():
    """A key server, agents for alice and bob, and carol, who has none."""
    with ExitStack() as stack:
        server, scratch = stack.enter_context(throwaway())
        homes = {name: enrol(server, scratch, name) for name in ("alice", "bob", "carol")}
        agents = {name: stack.enter_context(AgentProcess(homes[name])) for name in ("alice", "bob")}
        yield SimpleNamespace(server=server, scratch=scratch, homes=homes, **agents)


@pytest.fixture
def alice(site):
    with client(site.alice) as http:
        yield http


@pytest.fixture
def bob(site):
    with client(site.bob) as http:
        yield http
