"""Masking what a model writes, toward the caller, whole or as it streams."""

import functools
import re
from collections.abc import Callable, Sequence

import msgspec
import regex  # type: ignore[import-untyped]

from sluiceway.redaction.blobs import is_blob
from sluiceway.redaction.detector import Detector
from sluiceway.redaction.document import Document
from sluiceway.redaction.errors import failing_closed
from sluiceway.redaction.known import Known, holds
from sluiceway.redaction.leaves import Leaves
from sluiceway.redaction.parts import Part, encode
from sluiceway.redaction.placeholders import UNDERSCORE, UPSTREAM_LETTERS, upstream_placeholder
from sluiceway.redaction.restorer import Restorer, StreamRestorer
from sluiceway.redaction.rules.rule import HAN
from sluiceway.redaction.scope import Scope
from sluiceway.redaction.spans import BREAK, Span
from sluiceway.redaction.tables import may_begin_header, tables
from sluiceway.redaction.threads import Threads
from sluiceway.store.records.base import Json

WITHHELD = "the reply was withheld"
REACH = 256
"""No rule or model looks further than this from a value."""

_ALTERED_PLACEHOLDER = re.compile(rf"\W*(?:%5B)?[A-Z0-9_\\]+{UNDERSCORE}{UPSTREAM_LETTERS}(?:%5D)?\W*")
_SMALL_WORD = (
    "the(?! corner| inters)|(?<!corner |intersection )of|an|and|or|on|in|at|to|for|from|by|with|is|was|are"
    "|my|your|this|that|it|we|you|if|please"
)
# The last place that no value runs across, and after which the name models have seen as much as they read.
_LAST_PAUSE = regex.compile(
    rf"(?r)(?<= (?:{_SMALL_WORD}) )(?=\S+\s+\w)"
    rf"|(?<=[，。！？；])(?<![A-Za-z]\W*[{HAN}]*\W+)(?=[{HAN}][{HAN}，。！？；、]{{5}})"
    rf"|(?<=[\s{HAN}])(?=(?s:.){{{REACH}}})"
)
_UNCLOSED = re.compile(r"""[:=：] {0,3}["'][^"'\n]{0,64}\Z|[(（][^()（）\n]{0,40}\Z""")
"""A quoted password or a note after an address, which may hold a pause."""
_SPANS_WORDS = re.compile(r"[^!-~]|\\[sWDSpPxntQC]|\[\^|\[:|(?<!\\)\.")
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


class ReplyMasker:
    """It stands in for a `Restorer`: it masks, and then gives back the values that the caller supplied."""

    def __init__(
        self,
        scope: Scope,
        detector: Detector,
        known: Known,
        restorer: Restorer | None,
        sent: Sequence[Json],
        threads: Threads,
    ) -> None:
        """`sent` is the request after masking. What stayed readable in it stays so in the reply."""
        self.restorer = restorer
        self._sent = sent
        self._detector = detector
        self._scope = scope
        self._known = known
        self._threads = threads
        self._is_reading_ahead = False
        self._read: dict[str | bytes, tuple[list[Span], Json]] = {}

    async def read_ahead(self, size: int, work: Callable[[], object]) -> None:
        """Do `work` in a thread and keep what it masks, so that it is quick to do again on the event loop."""
        self._is_reading_ahead = True
        try:
            await self._threads.run(self._scope.keys.tenant, size, work)
        finally:
            self._is_reading_ahead = False

    def may_change(self, s: str) -> bool:
        return True

    def may_hold(self, fragment: str) -> bool:
        return True

    def text(self, s: str) -> str:
        masked: str = self._masked(s)
        return self.restorer.text(masked) if self.restorer else masked

    def json_text(self, s: str) -> str:
        masked: str = self._masked(s)
        return self.restorer.json_text(masked) if self.restorer else masked

    def value(self, v: Json) -> Json:
        return self.restorer.value(self._masked(v)) if self.restorer else self._masked(v)

    def stream(self, json_source: bool = False) -> "StreamMasker":
        return StreamMasker(self, json_source)

    def spans(self, text: str) -> list[Span]:
        if text in self._read:
            return self._read[text][0]
        with failing_closed(WITHHELD):
            return Document(text, self._detector).spans(self._known)

    def placeholder(self, kind: str, value: str) -> str:
        # One Chinese character, which may be a surname, is part of too many words to tell.
        if _ALTERED_PLACEHOLDER.fullmatch(value) or (len(value) > 1 and holds(self._sent_text, value)):
            return value
        return upstream_placeholder(self._scope.keys, kind, value)

    @functools.cached_property
    def lookahead(self) -> int:
        """What a stream keeps back because a known value or a tenant's pattern may span a pause."""
        if any(_SPANS_WORDS.search(pattern.regex) for pattern in self._scope.settings.patterns):
            return REACH
        return self._known.longest_phrase

    @functools.cached_property
    def _sent_text(self) -> str:
        texts = Leaves([each.values() if type(each) is Part else each for each in self._sent]).texts
        return BREAK.join([text for text in texts if not is_blob(text)]).lower()

    def _masked(self, value: Json) -> Json:
        with failing_closed(WITHHELD):
            key = value if isinstance(value, str) else encode(value)
            if (read := self._read.get(key)) is None:
                document = Document(value, self._detector)
                read = (spans := document.spans(self._known)), document.masked(spans, self.placeholder)
                if self._is_reading_ahead:
                    self._read[key] = read
            return read[1]


class StreamMasker:
    """Lets text go up to the last pause, once nothing that may follow could change how it is masked.

    JSON is held whole, since a key further on can say what a value is.
    """

    is_idle = False
    """What has gone can still be a cue."""

    def __init__(self, masker: ReplyMasker, json_source: bool) -> None:
        self._masker = masker
        self._json_source = json_source
        self._restoring = masker.restorer.stream() if masker.restorer else None
        self._text = ""
        """What is held back, after enough of what has gone to hold its cues."""
        self._gone = 0
        self._unread = 0

    def save(self) -> Json:
        return [self._text, self._gone, self._unread, self._restoring.save() if self._restoring else ""]

    def resume(self, saved: Json) -> None:
        self._text, self._gone, self._unread, held = saved
        if self._restoring:
            self._restoring.resume(held)

    def feed(self, s: str) -> str:
        self._text += s
        self._unread += len(s)
        # While much is held, reading it all again for each piece would take quadratic time.
        if self._json_source or (len(self._text) > 4 * REACH and self._unread < len(self._text) // 8):
            return ""
        self._unread, text = 0, self._text
        limit = len(text) - self._masker.lookahead
        if unclosed := _UNCLOSED.search(text, max(0, len(text) - 80)):
            limit = min(limit, unclosed.start())
        cut = self._pause(limit)
        if cut <= self._gone or (not self._gone and _may_be_json(text)):
            return ""
        for table in tables(text.replace(BREAK, " ")):
            if "\n" not in text[table.end :].lstrip():
                cut = min(cut, table.start)
            elif table.start < cut < table.end:
                cut = table.start
        return self._release(cut)

    def flush(self) -> str:
        try:
            if self._gone:
                return self._release(len(self._text)) + (self._restoring.flush() if self._restoring else "")
            return self._text and (self._masker.json_text if self._json_source else self._masker.text)(
                self._text
            )
        finally:
            self._text, self._gone = "", 0

    def _pause(self, limit: int) -> int:
        pauses = (each.start() for each in _LAST_PAUSE.finditer(self._text, max(0, self._gone - 16)))
        return next((at for at in pauses if at <= limit), 0)

    def _release(self, cut: int) -> str:
        text, done, parts = self._text, self._gone, list[str]()
        self._text, self._gone = "", 0  # so that, if masking fails, a flush has nothing to send
        spans = self._masker.spans(text)
        self._text, self._gone = text, done
        for start, end, kind in spans:
            if end > cut:
                cut = min(cut, start)
            elif end > done:
                parts += text[done:start], self._masker.placeholder(kind, text[start:end])
                done = end
        if cut <= self._gone:
            return ""
        released = "".join(parts) + text[done:cut]
        keep, line = cut - REACH, text.rfind("\n", 0, cut)
        if may_begin_header(text[line + 1 : cut]):
            keep = min(keep, line)
        # The mark keeps what is left from reading as the start of a text, or as JSON.
        self._text, self._gone = (f"…{text[keep:]}", cut - keep + 1) if keep > 1 else (text, cut)
        return self._restoring.feed(released) if self._restoring else released


ReplyFilter = Restorer | ReplyMasker
StreamFilter = StreamRestorer | StreamMasker


def _may_be_json(start: str) -> bool:
    if not start.lstrip().startswith(("{", "[", '"')):
        return False
    try:
        _check_json(start)
    except (ValueError, RecursionError) as error:
        return "truncated" in str(error)
    return True
