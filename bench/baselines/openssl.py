"""OpenSSL's own measure of a handshake: `s_time -new` against `s_server`."""

import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from bench import machine
from bench.baselines.cosmian import build_folder
from bench.baselines.programs import MissingError, ProgramError, once_started, run
from bench.baselines.race import Step
from bench.results import Cell
from bench.tls import chains
from bench.tls.contenders import Contender
from bench.tls.library import Library
from ska.common.addresses import free_port

_CLIENT = ("-cert", "client.pem", "-key", "client.pem", "-CAfile", "trusted.pem", "-verify", "2")


def find() -> tuple[str, str]:
    """The path and version of an `openssl` that has ML-DSA. Cosmian's build brings one."""
    for candidate in "openssl", str(build_folder() / "openssl" / "bin" / "openssl"):
        if program := shutil.which(candidate):
            found = re.match(r"OpenSSL (\d+)\.(\d+)\S*", run([program, "version"]).decode())
            if found and (int(found[1]), int(found[2])) >= (3, 5):
                return program, found[0]
    raise MissingError("no openssl command of version 3.5 or later is on the PATH")


@contextmanager
def handshakes(contender: Contender, folder: Path) -> Iterator[Step]:
    """Yield a step that connects for a second or two, and adds the mean of those handshakes."""
    program, version = find()
    for name, text in chains.credentials(Library(), contender).items():
        (folder / f"{name}.pem").write_text(text)
    address = f"127.0.0.1:{free_port()}"
    serve = (
        f"s_server -accept {address} -cert server.pem -CAfile trusted.pem -Verify 2 "
        f"-verify_return_error -groups {contender.group} -www -quiet"
    )

    def check() -> None:
        """s_time cannot tell whether the server accepted it, so ask for the server's report."""
        ask = [program, "s_client", "-connect", address, *_CLIENT, "-verify_return_error", "-quiet"]
        page = run(ask, cwd=folder, stdin=b"GET / HTTP/1.0\r\n\r\n")
        for sign in f"Shared groups: {contender.group}", f"signature type: {contender.sig}":
            if sign.encode() not in page:
                raise ProgramError(f"the report of s_server lacks {sign!r}")

    def step(cell: Cell) -> None:
        connect = [program, "s_time", "-connect", address, "-new", "-time", "1", *_CLIENT]
        cpu, start = machine.cpu_seconds(process), time.perf_counter()
        report = run(connect, cwd=folder)
        elapsed, cpu = time.perf_counter() - start, machine.cpu_seconds(process) - cpu
        if not (count := re.search(rb"([1-9]\d*) connections in", report)):
            raise ProgramError("s_time made no connection")
        cell.info["version"] = version
        cell.add(1000 * elapsed / int(count[1]), server_cpu_ms=1000 * cpu / int(count[1]))

    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        [program, *serve.split()], cwd=folder, stdin=quiet, stdout=quiet, stderr=quiet
    ) as server:
        try:
            process = psutil.Process(server.pid)
            once_started(server, check)
            yield step
        finally:
            server.kill()
