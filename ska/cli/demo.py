"""`ska demo`."""

import argparse
import json
import os
import time
from base64 import b64encode
from collections.abc import Callable

from ska.cli import options
from ska.device import Device
from ska.errors import KeyUnavailable, Refused, SkaError
from ska.protocol.tree import SessionKey
from ska.server.throwaway import throwaway


def demo_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It uses a temporary folder and a loopback port, and leaves nothing behind."
    parser.add_argument("--scheme", default="hybrid", help="see `ska schemes` (default: hybrid)")
    options.add_json(parser)


def demo(args: argparse.Namespace) -> None:
    def say(text: str) -> None:
        if not args.json:
            print(text, flush=True)

    os.environ["no_proxy"] = "*"  # No proxy could reach this server.
    with throwaway(allow_classic=True) as (server, scratch):
        url = server.config.urls[0]
        say(f"1. A key server is listening on {url}, behind mutual TLS 1.3.")
        say(f"2. Two devices enrol with the {args.scheme} scheme, in one request each.")
        devices = []
        for name in ("alice", "bob"):
            server.invite(name, scratch / f"{name}.invite", scheme=args.scheme)
            devices.append(Device.enroll(scratch / f"{name}.invite", scratch / name))
            say(f"     {name:<5}  fingerprint {devices[-1].status().fingerprint}")
        with devices[0] as alice, devices[1] as bob:
            issued = alice.session("bob")
            collected = bob.collect("alice", issued.id)
            say(f"3. alice issues a key for bob, and sends him only its id, {issued.id}.")
            say(f"     alice  {_text(issued)}\n     bob    {_text(collected)}")
            if issued.reveal() != collected.reveal():
                raise SkaError("the two keys differ; please report this as a bug")
            say("   Both hold the same key, and the server cannot compute it.")
            started = time.perf_counter()
            bob.collect_many("alice", [key.id for key in alice.sessions("bob", 1000)])
            spent = 1000 * (time.perf_counter() - started)
            say(f"4. 1,000 more keys take {spent:.0f} ms, and no network.")
            again = _refusal(lambda: bob.collect("alice", issued.id))
            say(f"5. bob asks for the first key again: {again}.")
            server.revoke("bob")
            say(f"6. The operator revokes bob, who then calls the server: {_refusal(bob.rekey)}.")
    if args.json:
        keys = {"alice": _text(issued), "bob": _text(collected)}
        print(json.dumps({"url": url, "scheme": args.scheme, "key_id": issued.id, "keys": keys}))


def _text(key: SessionKey) -> str:
    return b64encode(key.reveal()).decode()


def _refusal(attempt: Callable[[], object]) -> str:
    try:
        attempt()
    except (KeyUnavailable, Refused) as error:
        return str(error).partition(";")[0]
    raise SkaError("a request that must fail has succeeded; please report this as a bug")
