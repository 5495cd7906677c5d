"""A load generator's process. It speaks JSON lines on standard input and output.

In each round it is given its users, answers when each has a thread waiting, is given the
moment of release, and answers with what each user saw. The monotonic clock is system-wide.
"""

import json
import resource
import sys
import threading
import time
from contextlib import suppress
from typing import Any


def _enrol(invite: str, home: str, gate: threading.Event, outcome: dict[str, Any]) -> None:
    gate.wait()
    # Imported after the release, so that a process that is new pays for it as a command does.
    from bench.agreement.timer import StageTimer
    from ska.device import Device
    from ska.errors import SkaError

    timer = StageTimer()
    try:
        Device.enroll(invite, home, observer=timer).close()
    except SkaError as error:
        outcome["error"] = str(error)
    outcome.update(finished=time.monotonic(), stages=timer.totals)


def main() -> None:
    with suppress(ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for line in sys.stdin:
        users, gate = json.loads(line), threading.Event()
        outcomes: list[dict[str, Any]] = [{} for _ in users]
        threads = [
            threading.Thread(target=_enrol, args=(*user, gate, outcome), daemon=True)
            for user, outcome in zip(users, outcomes, strict=True)
        ]
        for thread in threads:
            thread.start()
        print("null", flush=True)
        if not (release := sys.stdin.readline()):
            return
        time.sleep(max(0, json.loads(release) - time.monotonic()))
        cpu = time.process_time()
        gate.set()
        for thread in threads:
            thread.join()
        print(json.dumps([outcomes, time.process_time() - cpu]), flush=True)


if __name__ == "__main__":
    main()
