"""ETSI 014 through the agents of this release and of another, under the load of `bench agent`."""

import argparse
import os
from functools import partial

import uvloop

from bench.agent import Load, _measure
from bench.baselines.programs import MissingError, ProgramError, locate, own_script, run
from bench.baselines.race import Race
from bench.errors import BenchError
from bench.results import Cell
from ska.agent.throwaway import AgentProcess
from ska.common.addresses import free_port
from ska.server.throwaway import ServerProcess

CONNECTIONS = 1, 16
SECONDS = 1.0


def _start(race: Race, work: str, program: str) -> list[AgentProcess]:
    """Only commands that every release has, since no release opens a later one's files."""
    folder, url = race.folder(work), f"https://127.0.0.1:{free_port()}"
    server = folder / "server"
    # So that the authority's key, in a release that has one, is thrown away too.
    ska = partial(run, env=os.environ | {"SKA_AUTHORITY": str(folder / "authority.key")})
    ska([program, "init", "--dir", server, "--url", url])
    serve = program, "serve"
    race.stack.enter_context(ServerProcess(server, url, "--workers", "1", command=serve))
    agents = []
    for name in "alice", "bob":
        home, invite = folder / name, folder / f"{name}.invite"
        ska([program, "invite", name, "--dir", server, "-o", invite])
        ska([program, "enroll", invite, "--home", home])
        ska([program, "consumer", "bench", "--home", home, "-o", home / "consumer"])
        agents.append(race.stack.enter_context(AgentProcess(home, command=(program, "agent"))))
    return agents


def _enter(race: Race, work: str, program: str) -> None:
    agents, version = _start(race, work, program), run([program, "--version"]).decode().strip()

    def step(connections: int, cell: Cell) -> None:
        cell.info["version"] = version
        try:
            uvloop.run(_measure(agents, Load("etsi", connections, 1), SECONDS, cell))
        except (BenchError, OSError, EOFError) as error:
            raise ProgramError(str(error) or type(error).__name__) from None

    for connections in CONNECTIONS:
        race.add(f"{work}-{connections}", partial(step, connections))


def etsi(race: Race, args: argparse.Namespace) -> None:
    _enter(race, "etsi", own_script("ska"))
    with race.optional(*(f"release-{connections}" for connections in CONNECTIONS)):
        if not args.release:
            raise MissingError("another release to compare with; name its `ska` with --release")
        _enter(race, "release", locate(args.release))
