"""How the demo's words look."""

import errno
import re

from rich.console import Console
from rich.text import Text

from sluiceway.cli.output import printable

WIDEST = 110


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit from inside the story's task, before the servers have been stopped."""
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")


class Screen:
    def __init__(self) -> None:
        self._console = _Console(markup=False, highlight=False, emoji=False)
        self._console.width = min(self._console.width, WIDEST) if self._console.is_terminal else WIDEST

    def heading(self, title: str) -> None:
        self._console.print(Text(f"\n{title}", "bold"))

    def say(self, words: str, style: str = "") -> None:
        """A placeholder is cut to the first letters of its hash."""
        text = Text(re.sub(r"(\[[A-Z_]+_[a-z]{3})[a-z]+\]", r"\1…]", printable(words)), style)
        text.highlight_regex(r"\[[A-Z_]+_\w+…\]", "magenta")
        text.highlight_regex(r"`[^`]+`", "cyan")
        for line in text.wrap(self._console, self._console.width - 3):
            line.rstrip()
            self._console.print(Text("   ") + line, soft_wrap=True)

    def paste(self, line: str) -> None:
        """Unwrapped, so that it can be copied."""
        self._console.print(Text(f"     {printable(line)}", "cyan"), soft_wrap=True)
