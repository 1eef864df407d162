"""Structured diagnostics. They go through `logging`, so the embedding program decides where they end up."""

import logging
from typing import cast

import structlog


def get_logger(name: str) -> structlog.stdlib.BoundLogger:
    processors = [structlog.stdlib.filter_by_level, structlog.processors.LogfmtRenderer(key_order=["event"])]
    logger = structlog.wrap_logger(logging.getLogger(f"shoal.{name}"), processors, structlog.stdlib.BoundLogger)  # type: ignore[arg-type]
    return cast(structlog.stdlib.BoundLogger, logger)
