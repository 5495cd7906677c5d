"""Copying each new row of the audit log to the server's log, whichever process or node wrote it."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ska.common.logs import log
from ska.common.operator.commands import News, Operator
from ska.errors import SkaError
from ska.server.admin.local import Local
from ska.server.directory import Directory

_PAUSE_SECONDS = 0.5
_LAST_LOOK_SECONDS = 2


@contextmanager
def copying(directory: Directory) -> Iterator[None]:
    stopped, news = threading.Event(), Operator(Local(directory), None, None).news()
    thread = threading.Thread(target=_copy, args=(news, stopped), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(_LAST_LOOK_SECONDS)


def _copy(news: News, stopped: threading.Event) -> None:
    while True:
        is_last = stopped.wait(_PAUSE_SECONDS)
        # The workers log what is wrong with the store, and the next look goes on from here.
        with suppress(SkaError):
            for event in news.read():
                log(
                    "audit",
                    logging.INFO,
                    **{name: value for name, value in event._asdict().items() if value},
                )
        if is_last:
            return
