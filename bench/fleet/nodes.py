"""The key server's side of `bench fleet`: its nodes, and what can be read off them."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench import machine
from bench.agreement.host import edit_settings
from ska.common.addresses import free_port
from ska.server import Server, config
from ska.server.store import sqlite
from ska.server.throwaway import ServerProcess

WORKERS = 2


class Node(ServerProcess):
    def __init__(self, path: Path, url: str) -> None:
        self._metrics = f"127.0.0.1:{free_port()}"
        listen = url.removeprefix("https://")
        super().__init__(path, url, "--listen", listen, "--metrics", self._metrics)

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.pid)
        return [parent, *parent.children(recursive=True)]

    def readings(self) -> Counter[str]:
        """Return how many `workers` and `watches` it has, and its requests by operation."""
        # With none of httpx's set-up, as this shares the cores with what it measures.
        with closing(HTTPConnection(self._metrics, timeout=60)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        wanted = "ska_requests_total", "ska_workers", "ska_watches"
        text = "\n".join(at for at in lines if at.startswith(wanted) and not at.endswith(" 0.0"))
        found: Counter[str] = Counter()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if sample.name == "ska_requests_total":
                    found[sample.labels["operation"]] += int(sample.value)
                elif sample.name in ("ska_workers", "ska_watches"):
                    found[sample.name.removeprefix("ska_")] = int(sample.value)
        return found


class Nodes:
    """`running` are those that serve now."""

    def __init__(self, server: Server, running: list[Node]) -> None:
        self.server, self.running = server, running

    def readings(self) -> Counter[str]:
        return sum((node.readings() for node in self.running), Counter())

    def cpu_ms(self) -> float:
        """Of the workers. Their parent mostly answers this experiment's scrapes."""
        seconds = 0.0
        for node in self.running:
            for process in node.processes()[1:]:
                with suppress(OSError):
                    seconds += machine.cpu_seconds(process)
        return seconds * 1000

    def memory_bytes(self) -> int:
        """Resident, with shared pages counted in each process."""
        return sum(each.memory_info().rss for node in self.running for each in node.processes())

    def store_bytes(self) -> int:
        database = self.server.directory.store.database
        if self.server.config.database:
            with database.reading() as cursor:
                return int(cursor.query("SELECT pg_database_size(current_database())")[0][0])
        database.flush()
        return (self.server.path / sqlite.FOLDER / sqlite.FILE).stat().st_size


@contextmanager
def serving(scratch: Path, database: str | None, lifetime: int, devices: int) -> Iterator[Nodes]:
    """One node on SQLite, or two on PostgreSQL."""
    paths = [scratch / name for name in ("first", "second")[: 2 if database else 1]]
    urls = [f"https://127.0.0.1:{free_port()}" for _ in paths]
    authority = scratch / "authority.key"
    Server.init(paths[0], urls, database=database, authority=authority).close()
    edit_settings(paths[0] / config.FILE, {"link_lifetime": lifetime, "workers": WORKERS})
    if database:
        shutil.copytree(paths[0], paths[1])
        # Devices prefer the first URL, so it turns half of them away to the second.
        edit_settings(paths[0] / config.FILE, {"max_watches": devices // 2 // WORKERS})
    with ExitStack() as stack:
        server = stack.enter_context(Server.open(paths[0], authority=authority))
        running = [stack.enter_context(Node(*each)) for each in zip(paths, urls, strict=True)]
        nodes = Nodes(server, running)
        deadline = time.monotonic() + 60
        while nodes.readings()["workers"] < WORKERS * len(paths) and time.monotonic() < deadline:
            time.sleep(0.1)
        yield nodes
