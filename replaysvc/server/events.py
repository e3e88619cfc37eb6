"""The server's log: one event a line, plain or as JSON."""

from __future__ import annotations

import datetime
import json
import logging
import sys

from replaysvc.errors import SpecError

logger = logging.getLogger("replaysvc.server")


def info(event: str, message: str, **fields: object) -> None:
    log(logging.INFO, event, message, fields)


def warning(event: str, message: str, **fields: object) -> None:
    log(logging.WARNING, event, message, fields)


def error(event: str, message: str, **fields: object) -> None:
    log(logging.ERROR, event, message, fields)


def installing(progress: str) -> None:
    info("installing_engine", progress)


def failure(cause: Exception) -> None:
    """The error that ends the server."""
    fields = {"error": str(cause), "bad_input": isinstance(cause, SpecError)}
    log(logging.ERROR, "failed", " ".join(map(str.strip, str(cause).splitlines())), fields)


def log(level: int, event: str, message: str, fields: dict[str, object]) -> None:
    logger.log(level, "%s", printable(message), extra={"event": event, "fields": fields})


def printable(text: str) -> str:
    """The text on one line, with no character that a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def timestamp(seconds: float, precision: str = "seconds") -> str:
    moment = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    return moment.isoformat(timespec=precision).replace("+00:00", "Z")


def write_to_stderr(as_json: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if as_json else _PlainFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.raiseExceptions = False  # a closed terminal must not get in the way of the final save


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{timestamp(record.created)} {record.levelname:<7} {record.getMessage()}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(
            {
                "time": timestamp(record.created, "milliseconds"),
                "level": record.levelname.lower(),
                "event": getattr(record, "event", ""),
                "message": record.getMessage(),
                **getattr(record, "fields", {}),
            }
        )
