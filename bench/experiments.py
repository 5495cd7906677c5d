"""The experiments, each a module that is imported only when it is asked for.

An experiment provides:

    add_options(parser)     declare its options, which are also the keys of an experiment file
    run(args, session)      measure one sweep with `bench.session.Session`, once in each replicate
    sections(cells)         turn its cells into tables and plots, for terminal and report alike

It may also provide:

    check(sweeps)           refuse the options of any of its sweeps, before anything runs
    findings(extra)         the sections for what it left in `session.extras` under its own name
    serve(args)             be the serving side of two hosts, if `args.serve` is set
"""

import importlib
from types import ModuleType

from bench.errors import UsageError

EXPERIMENTS = {
    "run": ("bench.agreement.run", "time a whole agreement, as a call and as a process"),
    "stages": ("bench.agreement.stages", "time each stage of an agreement"),
    "multiuser": ("bench.agreement.multiuser", "enrol many users at once"),
    "network": ("bench.agreement.network", "enrol under delay, loss and limited bandwidth"),
    "entropy": ("bench.agreement.material", "score the Shannon entropy of the key material"),
    "eavesdropper": ("bench.agreement.eavesdropper", "tell enrolments apart by their traffic"),
    "tls": ("bench.tls.command", "weigh SKA against post-quantum TLS 1.3"),
    "traffic": ("bench.traffic.command", "count what SKA sends to its key server"),
    "primitives": ("bench.primitives", "time KEMs and signatures"),
    "agent": ("bench.agent", "time key delivery through the agent"),
    "fleet": ("bench.fleet.command", "keep a large fleet in step, and size a larger one"),
    "peers": ("bench.baselines.command", "measure other systems beside SKA"),
}


def module(name: str) -> ModuleType:
    if name not in EXPERIMENTS:
        raise UsageError(f"unknown experiment {name!r}. This bench has {', '.join(EXPERIMENTS)}.")
    return importlib.import_module(EXPERIMENTS[name][0])
