"""The rules and the dashboard, in a real Prometheus that scrapes a real node and agent."""

import json
import re
import subprocess

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ska.agent.throwaway import AgentProcess
from ska.common.addresses import free_port
from ska.errors import Refused
from tests.agent.support import client, etsi_agree, home_of
from tests.harness import Deployment
from tests.harness.services import ROOT, Service, wait_for
from tests.server.support import monitor, tls_client

DASHBOARD = json.loads((ROOT / "deploy/ska-dashboard.json").read_text())
VARIABLES = {"$node": ".*", "$agent": ".*", "$__rate_interval": "1m", "$__range": "1h"}
SELECTOR = re.compile(r"\{__name__[^}]*\}|\b(?:ska_\w+|up\b)(?:\{[^}]*\})?")


class Prometheus(Service):
    def __init__(self, program, directory, jobs):
        super().__init__(directory)
        self.program = program
        settings = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
            "rule_files": [str(ROOT / "deploy/ska-alerts.yml")],
            "scrape_configs": [
                {"job_name": job, "static_configs": [{"targets": [target]}]}
                for job, target in jobs.items()
            ],
        }
        (self.directory / "prometheus.yml").write_text(json.dumps(settings))

    def spawn(self, **streams):
        options = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
        command = [self.program, *options, f"--web.listen-address=127.0.0.1:{self.port}"]
        return subprocess.Popen(command, cwd=self.directory, **streams)

    def ready(self):
        try:
            return self.get("/-/ready").is_success
        except httpx.TransportError:
            return False

    def get(self, path, **params):
        url = f"http://127.0.0.1:{self.port}{path}"
        return httpx.get(url, params=params, trust_env=False, timeout=60)

    def query(self, expression):
        answer = self.get("/api/v1/query", query=expression)
        assert answer.is_success, (expression, answer.text)
        return answer.json()["data"]["result"]


def counters(page):
    families = text_string_to_metric_families(page)
    return {
        (sample.name, *sorted(sample.labels.items()))
        for family in families
        for sample in family.samples
        if family.type in ("counter", "histogram")
    }


@pytest.fixture(scope="module")
def site(program, tmp_path_factory):
    jobs = {f"ska-{job}": f"127.0.0.1:{free_port()}" for job in ("server", "agent")}
    with Deployment(tmp_path_factory.mktemp("site"), nodes=1, metrics=jobs["ska-server"]) as site:
        site.start()
        site.at_first = counters(monitor(site, "/metrics").text)
        site.prometheus = site.enter_context(Prometheus(program("prometheus"), site.file(), jobs))
        alice, bob = home_of(site, "alice"), home_of(site, "bob")
        site.alice = site.enter_context(AgentProcess(alice, "--metrics", jobs["ska-agent"]))
        site.bob = site.enter_context(AgentProcess(bob))
        wait_for(lambda: len(site.prometheus.query("max_over_time(up[1h]) == 1")) == 2, "scrapes")
        yield site


def queries(prometheus):
    for group in prometheus.get("/api/v1/rules").json()["data"]["groups"]:
        yield from (rule["query"] for rule in group["rules"])
    for variable in DASHBOARD["templating"]["list"]:
        yield from re.findall(r"label_values\((\w+),", variable["query"])
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            yield re.sub(r"\$\w+", lambda found: VARIABLES[found[0]], target["expr"])


def alternatives(selector):
    """Turn `x{a=~"b|c"}` into a selector for each, so that one misspelt word shows."""
    if not (found := re.search(r'(?<==~")[\w|]+\|\w+(?=")|\([\w|]+\)', selector)):
        return [selector]
    return [selector.replace(found[0], word) for word in found[0].strip("()").split("|")]


def test_every_query_runs_and_all_that_it_names_is_exported(site):
    selectors = set()
    for query in queries(site.prometheus):
        site.prometheus.query(query)
        found = SELECTOR.findall(query)
        assert found, query
        selectors.update(*map(alternatives, found))
    with client(site.alice) as alice:
        declared = re.findall(r"(?m)^# TYPE (\w+)", alice.get("/metrics").text)
    for selector in selectors:
        if of_an_output := re.match(r'\{__name__=~"(\w+)"', selector):
            # These have a series for each output, and this agent has none.
            assert of_an_output[1] in declared
        else:
            assert site.prometheus.query(f"last_over_time({selector}[1h])"), selector


def test_the_first_sign_of_theft_is_a_rise_and_raises_the_alert(site):
    alert = 'ALERTS{alertname="SkaPossibleTheft",alertstate="firing"}'
    site.use(invite := site.invite())
    assert not site.prometheus.query(alert)
    with pytest.raises(Refused, match="already used"):
        site.use(invite)
    for query in (alert, 'increase(ska_requests_total{outcome="spent"}[1h]) > 0'):
        wait_for(lambda query=query: site.prometheus.query(query), query)


def test_no_counter_appears_only_with_its_first_event(site):
    with client(site.alice) as alice, client(site.bob) as bob, tls_client(site) as node:
        before = counters(alice.get("/metrics").text)
        assert etsi_agree(alice.get, "alice", bob.get, "bob")
        for path in ("/api/v1/keys/nobody/enc_keys", "/api/nothing", "/key", "/nothing"):
            for method in ("GET", "PUT"):
                assert not alice.request(method, path).is_success
                assert not node.request(method, path).is_success
        assert node.post("/v2/messages", content=b"x").status_code == 403
        device = site.enrol()
        device.rekey()
        site.server.revoke(device.name)
        with pytest.raises(Refused):
            device.sync()
        revoked = 'ska_requests_total{outcome="revoked"} > 0'
        wait_for(lambda: site.prometheus.query(revoked), "the worker's report")
        assert counters(alice.get("/metrics").text) == before
    assert counters(monitor(site, "/metrics").text) == site.at_first
