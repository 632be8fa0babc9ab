"""What the checks find, printed as it is found."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal, NamedTuple

import click

from sluiceway.cli.output import printable
from sluiceway.store.errors import SluicewayError

Level = Literal["ok", "warning", "fault"]
COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


class Finding(NamedTuple):
    level: Level
    subject: str
    message: str


class Report:
    def __init__(self, is_quiet: bool) -> None:
        self.findings: list[Finding] = []
        self._is_quiet = is_quiet

    def add(self, level: Level, subject: str, message: object) -> None:
        if (finding := Finding(level, subject, " ".join(str(message).split()))) not in self.findings:
            self.findings.append(finding)
            if not self._is_quiet:
                label = click.style(f"{level:8}", fg=COLOURS[level])
                click.echo(label + printable(f"{subject}: {finding.message}"))

    def count(self, level: Level, subject: str | None = None) -> int:
        return sum(each.level == level and subject in (None, each.subject) for each in self.findings)

    def passed(self, subject: str, message: str) -> None:
        if not self.count("fault", subject):
            self.add("ok", subject, message)

    @contextlib.contextmanager
    def checking(self, subject: str, remedy: str = "") -> Iterator[None]:
        """A failure is a fault, and the checks after the block go on."""
        try:
            yield
        except (SluicewayError, OSError) as error:
            self.add("fault", subject, f"{str(error).rstrip('.')}. {remedy}" if remedy else error)


class Logged(logging.Handler):
    """The gateway tells some causes only to its log. This gives each task the lines that it caused."""

    _lines = ContextVar[list[str]]("lines")

    @classmethod
    def from_here(cls) -> list[str]:
        cls._lines.set(lines := list[str]())
        return lines

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.get([]).append(record.getMessage())
