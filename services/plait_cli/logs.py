"""How the services log: one line an event, on stderr."""

import json
import logging
from datetime import UTC, datetime
from enum import StrEnum

from plait_cli.terminal import plain, plain_lines


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": super().format(record),
        }
        about = {name: getattr(record, name, None) for name in ("job", "attempt", "rank")}
        return json.dumps(entry | {name: part for name, part in about.items() if part is not None})


class _PlainFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # A line break in a job's name must not be able to forge a second entry.
        return plain(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return plain_lines(super().format(record))


def start_logging(service: str, level: LogLevel, form: LogFormat = LogFormat.TEXT) -> None:
    handler = logging.StreamHandler()
    layout = "%(asctime)s %(levelname)-7s %(service)s: %(message)s"
    text = _PlainFormatter(layout, defaults={"service": service})
    handler.setFormatter(_JsonFormatter(service) if form is LogFormat.JSON else text)
    logging.basicConfig(level=level.name, handlers=[handler], force=True)
    # These log every request and every start, and their debug lines hold headers.
    for library in ("alembic", "httpcore", "httpx"):
        logging.getLogger(library).setLevel(logging.WARNING)
