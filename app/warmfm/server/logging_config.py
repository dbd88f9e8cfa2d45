"""Structured logs on standard error: JSON lines, or plain lines on a terminal."""

import logging
import sys
import traceback
from functools import partial

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger


def configure_logging(level: str, process_name: str) -> None:
    shared_processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        partial(_add_process_name, process_name),
        structlog.processors.format_exc_info if level == "debug" else redact_exception,
    ]
    renderer: Processor = (
        structlog.dev.ConsoleRenderer()
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[*shared_processors, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    library_handler = logging.StreamHandler()
    library_handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=shared_processors)
    )
    # Below WARNING, libraries log URLs and SQL parameters.
    logging.basicConfig(level=logging.WARNING, handlers=[library_handler], force=True)
    logging.captureWarnings(True)


def _add_process_name(
    process_name: str, _logger: WrappedLogger, _method: str, event: EventDict
) -> EventDict:
    event["process"] = process_name
    return event


def redact_exception(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
    """Keep an exception's type and stack, but not its message, which can quote ids or a URL."""
    error = event.pop("exc_info", None)
    if error is True:
        error = sys.exception()
    elif isinstance(error, tuple):
        _, error, _ = error
    if isinstance(error, BaseException):
        frames = traceback.extract_tb(error.__traceback__)
        event["error_type"] = type(error).__name__
        # SQLAlchemy wraps psycopg's error, whose class names the cause: InsufficientPrivilege.
        if error.__cause__:
            event["cause_type"] = type(error.__cause__).__name__
        event["stack_lines"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
    return event
