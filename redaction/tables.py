"""Tables in a text, such as CSV or Markdown, whose headers say what their columns hold."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sluiceway.redaction.rules.rule import HAN, Rule
from sluiceway.redaction.spans import BREAK, MAYBE_PERSON, Span
from sluiceway.redaction.telling_keys import key_type, told_type

_WORD = rf"[A-Za-z0-9_{HAN}()（）#?%$&./*'-]+"
_TITLE = rf' *"?{_WORD}(?: {_WORD}){{0,3}}"? *'
_HEADER = (
    rf"(?:[^ ,;\n\x00][^,;\n\x00]*[:：]|[,;\t|])?{_TITLE}[,;\t|]{_TITLE}(?:[,;\t|](?:{_TITLE})?)*(?:\r\n?|\n)"
)
HEADER = Rule("", rf"(?:^|[\r\n\x00]){_HEADER}[^\n\x00]*[,;\t|]", (), clues=(r"[,;\t|]",))
"""Fires on a line that could be a header. It has a clue so that it runs alone, as it has many states."""

_LINE = re.compile(r"[\n\0](?=([^\n\0,;\t|=]*+[,;\t|][^\n\0=]*+\n))")
_IS_HEADER = re.compile(_HEADER.replace(_WORD, _WORD + "+"))
_CELLS = {
    mark: re.compile(rf' *+(?:"((?:[^"\0]|"")*+)" *|([^{mark}\r\n\0]*+))(?:([{mark}])|\r?\n?)')
    for mark in "\t|,;"
}
_SOURCE_CODE = re.compile(
    r"\s*(?:[0-9]+\t|r?'|(?:from|import|return|def|var|let|const) )|\s.*, |.*, .*[,;]\s*$|.*\w\(\w+,"
)
"""Lists of names in a program, and a listing's line numbers."""
_IN_MARKUP = re.compile(r" *+(?:[*_`]|<\w+>)++([^*_`<]++)(?:[*_`]|</\w+>|&nbsp;)++")
"""Models put a row's name in bold."""
_LONE_RETURN = re.compile(r"\r(?!\n)")
_BLANK_LINES = re.compile(r"(?:[ \r]*+\n)*+")
_RULE = re.compile(r"[ |:+-]+\r?\n")
LONGEST_HEADER = 4096


class Table(NamedTuple):
    start: int
    end: int
    told: list[Span]


def tables(text: str) -> Iterator[Table]:
    """Those that have a telling header, each with the cells that its headers give away."""
    done, text = 0, _LONE_RETURN.sub("\n", text)
    for found in _LINE.finditer(f"\n{text}"):
        start, line = found.start(), found[1]
        if start < done or len(line) > LONGEST_HEADER or not _IS_HEADER.fullmatch(line):
            continue
        cells = _CELLS[max(_CELLS, key=line.count)]
        header, at = _row(text, start, cells)
        titles = [text[slice(*cell)].rpartition(":")[2].rpartition("：")[2].strip(" *") for cell in header]
        kinds = {column: kind for column, title in enumerate(titles) if (kind := key_type(title, ""))}
        if not kinds or _SOURCE_CODE.match(line):
            continue
        about_people = bool(set(kinds.values()) - {MAYBE_PERSON})
        first = at = rule.end() if (rule := _RULE.match(text, at)) else at
        told = []
        while at < len(text) and text[at] != BREAK:
            opening = blank.end() if (blank := _BLANK_LINES.match(text, at)) else at
            row, following = _row(text, opening, cells)
            # After a blank line, a sentence with as many commas could pass for a row.
            is_prose = opening > at and ", " in text[opening:following] and ", " not in line
            if len(row) < 2 or is_prose or ((at == first or opening > at) and len(row) != len(header)):
                break
            for column in kinds.keys() & range(len(row)):
                if kinds[column] == MAYBE_PERSON and (marked := _IN_MARKUP.fullmatch(text, *row[column])):
                    row[column] = marked.span(1)
                kind = told_type(titles[column], "", text[slice(*row[column])])
                if kind and (kind != MAYBE_PERSON or about_people):
                    told.append(Span(*row[column], "PERSON" if kind == MAYBE_PERSON else kind))
            at = following
        done = at
        yield Table(start, at, told)


def may_begin_header(line: str) -> bool:
    return len(line) < LONGEST_HEADER and bool(_IS_HEADER.fullmatch(f"{line}\n"))


def _row(text: str, at: int, cells: re.Pattern[str]) -> tuple[list[tuple[int, int]], int]:
    """Where each cell's value lies, which the `csv` module cannot say, and where the next row begins."""
    row = []
    while cell := cells.match(text, at):
        group = 2 if cell[1] is None else 1
        row.append((cell.start(group), cell.start(group) + len(cell[group].rstrip())))
        at = cell.end()
        if not cell[3]:
            break
    return row, at
