"""How the services log: one line an event, on stderr."""

import logging
from enum import StrEnum

from plait_cli.terminal import plain, plain_lines


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class _PlainFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # A line break in a job's name must not be able to forge a second entry.
        return plain(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return plain_lines(super().format(record))


def start_logging(service: str, level: LogLevel) -> None:
    handler = logging.StreamHandler()
    layout = "%(asctime)s %(levelname)-7s %(service)s: %(message)s"
    handler.setFormatter(_PlainFormatter(layout, defaults={"service": service}))
    logging.basicConfig(level=level.name, handlers=[handler], force=True)
    # These log every request and every start, and their debug lines hold headers.
    for library in ("alembic", "httpcore", "httpx"):
        logging.getLogger(library).setLevel(logging.WARNING)
