"""Structured diagnostics. They go through `logging`, so the embedding program decides where they end up."""

import logging
from collections.abc import MutableMapping
from typing import Any, cast

import structlog

_LOGFMT = structlog.processors.LogfmtRenderer(key_order=["event"])


def _render(logger: object, level: str, fields: MutableMapping[str, Any]) -> Any:
    """The record also has the fields themselves, for a formatter that wants them."""
    error = fields.pop("exc_info", None)
    return (_LOGFMT(logger, level, dict(fields)),), {"extra": {"fields": fields}, "exc_info": error}


def get_logger(name: str) -> structlog.stdlib.BoundLogger:
    processors = [structlog.stdlib.filter_by_level, _render]
    logger = structlog.wrap_logger(logging.getLogger(f"shoal.{name}"), processors, structlog.stdlib.BoundLogger)
    return cast(structlog.stdlib.BoundLogger, logger)
