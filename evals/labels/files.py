"""Reading label files: JSON Lines, or CSV as spreadsheets save it."""

import csv
import functools
import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby, islice
from pathlib import Path

import msgspec

from sluiceway.evals.route import NO_MEMBER
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.base import Json
from sluiceway.store.user_files import read_text

FIELDS = {name: name for name in ("input", "expected", "run", "tenant", "thread", "reply")} | {
    "run_id": "run",
    **dict.fromkeys(
        ("输入", "用户输入", "问题", "用户问题", "客户问题", "消息", "用户消息", "客户消息"), "input"
    ),
    **{wish + what: "expected" for wish in ("期望", "预期") for what in ("", "路由", "结果")},
    # Under a name that is not known, an optional column would be passed over like a column of notes.
    **dict.fromkeys(("会话", "会话id", "会话_id", "会话号", "会话编号", "对话id", "对话编号"), "thread"),
    **dict.fromkeys(("回复", "客服回复"), "reply"),
}
_PLAIN_NAMES = frozenset(FIELDS.values())
SEPARATORS = ",;\t|"
HEADER_WITHIN_ROWS = 20
# A slash is left out because route names hold it, as in `weather/find`.
_BETWEEN_STEPS = re.compile(r"[-=－＝—]*[>＞]|[→⇒➔➜›»〉》﹥,;|，；｜、\n]")
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?E\+\d+")


class LabelRow(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    line: int
    """Where the row starts in its file."""
    expected: tuple[str, ...]
    input: str | None = None
    run: str | None = None
    tenant: str | None = None
    thread: str | None = None
    """Rows that share it, and their tenant, are one conversation."""
    reply: str | None = None
    """The answer that followed."""
    labelled: bool = True
    """False for a recorded turn that is only there as context. `expected` is then the route that it took."""
    is_answer: bool = False
    """It was played as the answer to a question, and so need not match a run of its own."""


class _BadRow(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"{line}: {cause}")


_Records = Iterator[tuple[int, dict[str, Json]]]


def read_labels(path: Path, *, need_expected: bool = True) -> list[LabelRow]:
    """Every row of the file. Each has an `input` or a `run`; only blank rows are passed over."""
    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r"\s*(\[\s*)?\{", text)
    try:
        records = _json_records(text) if is_json or not text.strip() else _csv_records(text, need_expected)
        rows = [_label(line, record, need_expected) for line, record in records]
        if not is_json:
            _check_merged_threads(rows)
            _check_rounded_threads(rows)
        return rows
    except _BadRow as error:
        raise SluicewayError(f"{path}:{error}") from error


def conversations(rows: Iterable[LabelRow]) -> list[list[LabelRow]]:
    """The rows of each thread, in the file's order. A row with no thread stands alone."""
    found: dict[object, list[LabelRow]] = {}
    for place, row in enumerate(rows):
        thread = row.thread and unicodedata.normalize("NFKC", row.thread)  # typed digits may be full-width
        found.setdefault((row.tenant, thread) if thread else place, []).append(row)
    return list(found.values())


def with_answers(rows: list[LabelRow], answered: Mapping[str, list[int]]) -> list[LabelRow]:
    """`answered` has the lines that each run took. Its label is their routes, one after another."""
    by_line, labels = {row.line: row for row in rows}, []
    for run, lines in answered.items():
        steps = (step for line in lines for step in by_line[line].expected)
        labels.append(LabelRow(line=lines[0], run=run, expected=tuple(step for step, _ in groupby(steps))))
    answers = {line for lines in answered.values() for line in lines[1:]}
    return [msgspec.structs.replace(row, is_answer=row.line in answers) for row in rows] + labels


def _check_merged_threads(rows: list[LabelRow]) -> None:
    """A sheet saves a merged cell in its first row only, which would make every follow-up stand alone."""
    threads = [row.thread for row in rows if row.thread]
    if threads and rows[0].thread and len(set(threads)) == len(threads) <= len(rows) / 2:
        line = next(row.line for row in rows if not row.thread)
        raise _BadRow(line, "`thread` is empty here, and no thread has a second row. Give it in every row.")


def _check_rounded_threads(rows: list[LabelRow]) -> None:
    """A sheet saves a long number with only its first digits, which would join separate conversations."""
    for row in rows:
        if row.thread and _ROUNDED.fullmatch(row.thread):
            raise _BadRow(
                row.line,
                f"the thread {row.thread} is a long number that a spreadsheet has rounded."
                " Format the column as text, and enter the numbers again.",
            )


def _json_records(text: str) -> _Records:
    decode = msgspec.json.Decoder().decode
    # Not `splitlines`, which also cuts at U+2028 inside a string.
    for line, source in enumerate(map(str.strip, text.split("\n")), 1):
        if not source:
            continue
        try:
            record = decode(source)
        except (msgspec.DecodeError, RecursionError) as error:
            raise _BadRow(line, f"each line must be one whole JSON object ({error}).") from error
        if type(record) is not dict:
            raise _BadRow(line, 'each line must be one JSON object, such as {"input": …, "expected": […]}.')
        if not _PLAIN_NAMES.issuperset(record):
            values = list(record.values())
            record = {field: values[place] for field, place in _places(record, line).items()}
        yield line, record


def _csv_records(text: str, need_expected: bool) -> _Records:
    header_line, header, separator = _find_header(text, need_expected)
    places = _places(header, header_line)
    padded = any(name.startswith(" ") for name in header[1:])
    *titles, body = text.split("\n", header_line - 1)
    _check_titles(titles, separator, places)
    for line, cells in islice(_csv_rows(body, separator, first_line=header_line, padded=padded), 1, None):
        if not "".join(cells).strip() or _names(cells) == _names(header):
            continue
        if "".join(cells[_width(header) :]).strip():
            raise _BadRow(
                line,
                f"this row has {_width(cells)} cells and the header has {_width(header)}. "
                f"Name every column, and put quotes around text that holds {separator!r}.",
            )
        yield (
            line,
            {field: cells[at] for field, at in places.items() if at < len(cells) and cells[at].strip()},
        )


def _find_header(text: str, need_expected: bool) -> tuple[int, list[str], str]:
    """The line that names the most columns, its cells, and the separator that shows them."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    candidates = [
        (number, _cells(line, separator), separator)
        for number, line in lines[:HEADER_WITHIN_ROWS]
        for separator in SEPARATORS
    ]
    best = max(candidates, key=lambda candidate: len(_fields(candidate[1])))
    fields = _fields(best[1])
    if fields & {"input", "run"} and ("expected" in fields or not need_expected):
        return best
    wanted = "`input` or `run`" + (", and `expected`" if need_expected else "")
    number, line = lines[0]
    raise _BadRow(number, f"no header row names the columns {wanted}. The file starts with {line[:80]!r}.")


def _check_titles(titles: list[str], separator: str, places: Mapping[str, int]) -> None:
    """Sorting a sheet can move its header down among the labels."""
    for line, title in enumerate(titles, 1):
        row = dict(enumerate(_cells(title, separator)))
        key = row.get(places.get("input", -1)) or row.get(places.get("run", -1))
        steps = _BETWEEN_STEPS.split(row.get(places.get("expected", -1), ""))
        if key and all(re.fullmatch(r"[^\W\d][\w/-]*", step.strip(" []'\"")) for step in steps):
            raise _BadRow(line, "this looks like a label, but it stands above the header row.")


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=separator))


def _csv_rows(text: str, separator: str, *, first_line: int, padded: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=padded, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise _BadRow(line, f"a quote in this row is not closed, or a cell is too long ({error}).") from error


def _width(cells: list[str]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _names(cells: Iterable[str]) -> list[str]:
    return list(map(_name, cells))


@functools.lru_cache(256)
def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower())


def _fields(cells: Iterable[str]) -> set[str]:
    return {FIELDS[name] for name in _names(cells) if name in FIELDS}


def _places(names: Collection[str], line: int) -> dict[str, int]:
    places: dict[str, int] = {}
    plains = _names(names)
    for place, (name, plain) in enumerate(zip(names, plains, strict=True)):
        if re.fullmatch(r"expected[_.]?\d+", plain):
            raise _BadRow(line, f"{name!r}: put the whole route in `expected`, as in `billing > refunds`.")
        field = FIELDS.get(plain)
        if field in plains and not plain.isascii():  # beside the English column, it holds notes
            continue
        if plain == "会话" and "expected" in plains:
            raise _BadRow(
                line,
                "`会话` may hold notes, or say which rows are one conversation."
                " Rename it to `备注` for notes, or to `thread` for conversations.",
            )
        if field and places.setdefault(field, place) != place:
            raise _BadRow(line, f"`{field}` is given twice.")
    return places


def _label(line: int, record: dict[str, Json], need_expected: bool) -> LabelRow:
    expected = record.pop("expected", None)
    for field, value in record.items():
        is_name = field != "input" and field != "reply"
        if is_name and type(value) in (str, int):
            record[field] = str(value).strip() or None
        elif field == "reply" and value is not None and type(value) is not str:
            record[field] = msgspec.json.encode(value).decode()  # a graph may answer with data
        elif value is not None and type(value) is not str:
            raise _BadRow(line, f"`{field}` must be text.")
    try:
        route = _route(tuple(expected) if type(expected) is list else expected)
    except (TypeError, AttributeError, ValueError):
        cause = f"`expected` must be a route's name or a list of names, not {expected!r:.80}."
        raise _BadRow(line, cause) from None
    row = LabelRow(line=line, expected=route or (), **record)
    if row.input is None and row.run is None:
        raise _BadRow(line, "this row has neither an `input` nor a `run`.")
    if route is None and need_expected:
        raise _BadRow(line, "this row has no `expected` route. Write [] if no member should be chosen.")
    return row


@functools.lru_cache(4096)  # a million rows then share a few routes
def _route(value: str | tuple[str, ...] | None) -> tuple[str, ...] | None:
    """A list of names, or one cell such as `billing > refunds` or `["billing", "refunds"]`."""
    if value is None or value == "":
        return None
    steps: Iterable[str] = value
    if isinstance(value, str):
        cell = value.strip()
        if listed := re.fullmatch(r"[\[［【](.*)[\]］】]", cell, re.DOTALL):
            cell = re.sub(r"""(?<=['"])\s+(?=['"])""", ",", listed[1].strip())
            if not cell:
                return ()
        steps = [step.strip().strip("'\"“”‘’") for step in _BETWEEN_STEPS.split(cell)]
    names = [step.strip() for step in steps]
    if not all(names):
        raise ValueError
    return tuple(name for name in names if name.casefold() != NO_MEMBER)
