"""Log lines with the tenant, run and trace that they belong to, masked whichever logger wrote them."""

import asyncio
import copy
import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

from sluiceway.redaction.logs import mask_log
from sluiceway.redaction.names.finder import models
from sluiceway.redaction.threads import WouldBlock
from sluiceway.store.errors import SluicewayError

Ids = Mapping[str, str]

DELAYED = "This line follows once the PII detector has loaded."

_IDS = "sluiceway_ids"
_CONTROLS = {
    code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}
_late_writer = ThreadPoolExecutor(1, "sluiceway-log")


def install(current_ids: Callable[[], Ids]) -> None:
    """Lines go to standard error: as text on a terminal, and otherwise as JSON."""
    models()  # now, or the first line would have to wait for them
    handler = logging.StreamHandler()
    style = _choice("SLUICEWAY_LOG_FORMAT", ("text", "json"), "text" if sys.stderr.isatty() else "json")
    handler.setFormatter(TextLines() if style == "text" else JsonLines())
    level = _choice("SLUICEWAY_LOG_LEVEL", ("debug", "info", "warning", "error"), "warning")
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)

    def make_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        # Masked as it is made, because a library or a user's node may have a handler of its own.
        return _masked(logging.LogRecord(*arguments, **options), current_ids())

    logging.setLogRecordFactory(make_record)
    logging.captureWarnings(True)
    log = logging.getLogger("sluiceway")
    sys.excepthook = lambda kind, error, stack: log.critical("The process failed.", exc_info=error)
    threading.excepthook = lambda failed: log.error("A thread failed.", exc_info=failed.exc_value)
    sys.unraisablehook = lambda failed: log.error("An error was ignored.", exc_info=failed.exc_value)


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record = _masked(record, {})
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.msg,
            **getattr(record, _IDS),
        }
        return json.dumps(line | ({"error": record.exc_text} if record.exc_text else {}), ensure_ascii=False)


class TextLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record = _masked(record, {})
        ids = " ".join(f"{name}={value}" for name, value in getattr(record, _IDS).items())
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {record.msg}"
        line += (f"  [{ids}]" if ids else "") + (f"\n{record.exc_text}" if record.exc_text else "")
        # A caller's text can neither start a line of its own nor drive the terminal.
        return line.translate(_CONTROLS).replace("\n", "\n    ")


def _masked(record: logging.LogRecord, ids: Ids) -> logging.LogRecord:
    """Leaves the record no raw text: its arguments and its exception become masked strings."""
    if hasattr(record, _IDS) or record.name is None:  # `makeLogRecord` starts blank, and fills it in after
        return record
    try:
        message = record.getMessage()
    except Exception:  # logging would print the raw arguments
        message = f"A log line from {record.filename}:{record.lineno} could not be formatted."
    details = [record.exc_text or ""]
    if record.exc_info and record.exc_info[1]:
        details = traceback.format_exception(record.exc_info[1])
    error = "".join([*details, record.stack_info or ""]).rstrip()
    record.msg, record.args = DELAYED, ()
    record.exc_text = record.exc_info = record.stack_info = None
    setattr(record, _IDS, ids)
    try:
        _fill(record, message, error, wait=not _is_on_an_event_loop())
    except WouldBlock:  # loading takes a second, for which every stream would pause
        _late_writer.submit(_write_late, copy.copy(record), message, error)
    return record


def _fill(record: logging.LogRecord, message: str, error: str, *, wait: bool) -> None:
    record.msg, record.exc_text = mask_log(message, wait=wait), mask_log(error, wait=wait) if error else None


def _write_late(record: logging.LogRecord, message: str, error: str) -> None:
    _fill(record, message, error, wait=True)
    logging.getLogger(record.name).handle(record)


def _is_on_an_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _choice(variable: str, choices: tuple[str, ...], default: str) -> str:
    value = (os.environ.get(variable) or default).lower()
    if value not in choices:
        raise SluicewayError(f"{variable} must be one of {', '.join(choices)}.")
    return value
