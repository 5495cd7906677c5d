"""Logs as one JSON object a line, on standard error."""

import json
import logging
import time
import traceback

logger = logging.getLogger("ska")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
            + f".{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[1]:
            # The type and the place only: a foreign exception's text may quote its input.
            line["exception"] = type(record.exc_info[1]).__name__
            line["stack"] = traceback.format_tb(record.exc_info[2])
        return json.dumps(line)


CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": "ska.common.logs.JsonFormatter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "loggers": {"ska": {"level": "INFO"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
}
"""For `logging.config.dictConfig`."""


def log(message: str, level: int = logging.INFO, **fields: object) -> None:
    if logger.isEnabledFor(level):
        # `logger.log` would also walk the stack for a place that no line shows.
        extra = {"fields": fields}
        logger.handle(logger.makeRecord(logger.name, level, "", 0, message, (), None, extra=extra))
