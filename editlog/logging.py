"""Structured diagnostics. They go through `logging`, so the embedding program decides where they end up."""

import logging
from collections.abc import MutableMapping
from typing import Any


def _render(logger: object, level: str, fields: MutableMapping[str, Any]) -> Any:
    """The record also has the fields themselves, for a formatter that wants them."""
    from structlog.processors import LogfmtRenderer

    error = fields.pop("exc_info", None)
    text = LogfmtRenderer(key_order=["event"])(logger, level, dict(fields))
    return (text,), {"extra": {"fields": fields}, "exc_info": error}


class Logger:
    """structlog takes a tenth of a second to import, which a command that logs nothing need not pay."""

    def __init__(self, name: str) -> None:
        self._standard = logging.getLogger(f"shoal.{name}")

    def info(self, event: str, **fields: object) -> None:
        self._log(logging.INFO, event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self._log(logging.WARNING, event, fields)

    def error(self, event: str, **fields: object) -> None:
        self._log(logging.ERROR, event, fields)

    def _log(self, level: int, event: str, fields: dict[str, object]) -> None:
        if self._standard.isEnabledFor(level):
            import structlog

            structlog.wrap_logger(self._standard, [_render], structlog.stdlib.BoundLogger).log(level, event, **fields)


def get_logger(name: str) -> Logger:
    return Logger(name)
