"""`ska serve`, but it dies by `kill -9` next to the commit that the file DIR/crash names."""

import os
import signal
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ska.protocol.observer import Observer
from ska.server.http.supervisor import serve
from ska.server.store.records import Store


def arm(order):
    writing = Store.writing

    def crash_if(moment):
        plan = order.read_text().split() if order.exists() else []
        if plan[:1] == [moment]:
            order.write_text(" ".join(plan[1:]))
            if not plan[1:]:
                os.killpg(0, signal.SIGKILL)

    @contextmanager
    def fatal(store):
        with writing(store) as records:
            yield records
            crash_if("before")
        crash_if("after")

    Store.writing = fatal
    return Observer()


if __name__ == "__main__":
    directory = Path(sys.argv[2])
    serve(directory, workers=1, make_observer=partial(arm, directory / "crash"))
