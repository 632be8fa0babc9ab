"""Masking without I/O: each distinct value is scanned once, and the run's known values are applied after."""

import functools
import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from sluiceway.redaction.blobs import without_blobs
from sluiceway.redaction.cache import Cache
from sluiceway.redaction.detector import Detector
from sluiceway.redaction.document import Document, Findings
from sluiceway.redaction.errors import MOST_VALUES, TooManyValues
from sluiceway.redaction.history import History
from sluiceway.redaction.known import Forms, Known, guessed_forms
from sluiceway.redaction.leaves import LONG_TEXT
from sluiceway.redaction.messages import message_digest
from sluiceway.redaction.names.finder import forget_words
from sluiceway.redaction.parts import Part, decode, encode
from sluiceway.redaction.placeholders import (
    rekeyed,
    stored_placeholder,
    upstream_placeholder,
)
from sluiceway.redaction.scope import Scope
from sluiceway.redaction.settings import PiiSettings
from sluiceway.redaction.spans import BREAK, Span, merged
from sluiceway.redaction.threads import HUGE_BYTES, INLINE_BYTES, may_wait, pace
from sluiceway.redaction.view import View
from sluiceway.store.records.base import Json, Masked
from sluiceway.store.sealing import TenantKeys

SCANS_BYTES = 32 << 20
SENT_BYTES = 24 << 20
TEXTS_BYTES = 4 << 20
OPENINGS_BYTES = 4 << 20
OPENING_PARTS = 3
"""Most conversations end at their first reply. Those have a small cache, so that they push no history out."""
TAGS = 4096


class Sent(msgspec.Struct, frozen=True):
    """A part as the provider may see it."""

    spans: list[Span]
    part: Part
    supplied: dict[str, str]
    """The values that were taken out, by placeholder."""


class Upstream(msgspec.Struct, frozen=True):
    sent: dict[int, Sent]
    """The parts in which something is masked."""
    followed: dict[int, list[Span]]
    """The spans of each part in which more is masked than it shows by itself."""
    refused: set[str]
    """Under `block`, the types that the request may not hold."""


class Kept(msgspec.Struct, frozen=True):
    """A value as it may be stored."""

    body: Masked
    found: dict[str, str] = {}
    """The values detected in it, with their types."""


@dataclass(slots=True)
class _Scan:
    """What a part's values show. It holds no text but the PII, so it is small however long they are."""

    digest: bytes
    findings: Findings
    lessons: tuple[tuple[str, str], ...]
    guesses: tuple[Forms, ...]
    taught: object = None
    searched: tuple[bytes, list[Span]] | None = None
    """The mark of the known values that it was last searched for, and all its spans then."""

    def weight(self) -> int:
        values = len(self.findings.detected) + len(self.guesses)
        return 450 + 300 * values + sum([len(value) for value, _ in self.lessons])


@dataclass(slots=True)
class Request:
    """A request's parts, and what is already known of them."""

    parts: Sequence[Part]
    keys: list[tuple[object, ...]]
    scans: list[_Scan | None]
    digests: list[bytes]
    """Of each part's values alone, so that moving a cache mark does not make a message another one."""
    unread: dict[int, list[Json]]
    """The values of the parts that have no scan."""
    new_bytes: int = 0


class Masker:
    """Its methods may run on the event loop and in threads at once."""

    def __init__(self) -> None:
        self.detector = functools.lru_cache(maxsize=1024)(functools.partial(Detector, most=MOST_VALUES))
        self._scans = Cache[_Scan](SCANS_BYTES)
        self._openings = Cache[_Scan](OPENINGS_BYTES)
        self._sent = Cache[Sent](SENT_BYTES)
        self._texts = Cache[list[Span]](TEXTS_BYTES)
        """What long texts showed on their way upstream, for when they are stored."""
        self.tag = functools.lru_cache(maxsize=TAGS)(self._tag)
        self._hits = Counter[tuple[str, str]]()
        self._hits_lock = threading.Lock()

    def hits(self) -> Counter[tuple[str, str]]:
        with self._hits_lock:
            return self._hits.copy()

    def forget(self) -> None:
        for cache in (self._scans, self._openings, self._sent, self._texts):
            cache.clear()
        forget_words()
        guessed_forms.cache_clear()
        self.tag.cache_clear()

    def _tag(self, keys: TenantKeys, settings: PiiSettings, text: str) -> Masked:
        """No name model reads a label: an agent may well be called Alice."""
        detector = self.detector(settings, names=False)
        while BREAK in (seen := View(text).text) or detector.suspects(seen):
            document = Document(text, detector, wait=may_wait())
            masked = document.masked(document.detected, functools.partial(stored_placeholder, keys))
            if masked == text:
                break
            text = masked
        return Masked(rekeyed(keys, text))

    def recognise(self, scope: Scope, parts: Sequence[Part]) -> Request:
        tenant, settings = scope.keys.tenant, scope.settings
        keys: list[tuple[object, ...]] = [(tenant, settings, part.digest, part.form) for part in parts]
        scans = self._scans.get_all(keys)
        request = Request(parts, keys, scans, [scan.digest if scan else b"" for scan in scans], {})
        for at in [at for at, scan in enumerate(scans) if scan is None]:
            if scan := self._openings.pop(keys[at]):
                digest = scan.digest
            else:
                values = parts[at].values()
                digest = hashlib.sha256(encode(values)).digest()
                scan = self._scans.get((tenant, settings, digest))
                if not (scan := scan or self._openings.pop((tenant, settings, digest))):
                    request.new_bytes += len(parts[at].raw)
                    if request.new_bytes <= HUGE_BYTES:  # more may have a long wait, and is read again then
                        request.unread[at] = values
            scans[at], request.digests[at] = scan, digest
            if scan:
                self._keep(self._scans, keys[at], scan)
        return request

    def for_upstream(self, scope: Scope, known: Known, request: Request, history: History) -> Upstream:
        """Learn from every part before any is masked, since a cue may come after the first mention."""
        documents: dict[int, Document] = {}
        values = 0

        def scanned(at: int) -> _Scan:
            nonlocal values
            scan = self._scan(scope, request, at, documents)
            self.detector(scope.settings).check_count(values := values + len(scan.findings.detected))
            return scan

        scans = [scan or scanned(at) for at, scan in enumerate(request.scans)]
        for scan in scans:
            if scan.lessons and scan.taught is not known.identity:
                for lesson in scan.lessons:
                    known.learn(*lesson)
                scan.taught = known.identity

        def document(at: int) -> Document:
            if at not in documents:
                pace(len(request.parts[at].raw))
                documents[at] = self._document(scope, request.parts[at].values(), scans[at].findings)
            return documents[at]

        result, mark = Upstream({}, {}, set()), known.mark
        earlier, echoes = history.spans, _echoes(history, scans, document)
        for at, scan in enumerate(scans):
            spans = detected = scan.findings.detected
            if mark and at >= history.settled:
                if (searched := scan.searched) is None or searched[0] != mark:
                    searched = scan.searched = mark, document(at).spans(known)
                spans = searched[1]
            if spans and scope.settings.upstream == "block":
                result.refused.update(scan.findings.sure_types(spans))
            if at in earlier or at in echoes:
                spans = merged([*earlier.get(at, ()), *echoes.get(at, ()), *spans])
            if not spans:
                continue
            if spans != detected:
                result.followed[at] = spans
            if (sent := self._sent.get(request.keys[at])) is None or sent.spans != spans:
                sent = _sent(scope, request.parts[at], document(at), spans)
                self._sent.put(request.keys[at], sent, 400 + len(sent.part.raw) + 300 * len(spans))
            result.sent[at] = sent
        return result

    def for_storage(self, scope: Scope, known: Known, sources: Sequence[bytes]) -> list[Kept]:
        """A message is stored once, so its scan is not kept.

        `sources` must come from `encode`. A caller's own bytes could repeat a key, and hide its first value.
        """
        documents, values = [], 0
        for source in sources:
            value = without_blobs(decode(source))
            try:
                document = self._document(scope, value)
                self.detector(scope.settings).check_count(values + len(document.detected))
            except TooManyValues:
                document = self._document(scope, _left_out(value))
            documents.append(document)
            values += len(document.detected)
        for document in documents:
            document.teach(known)
            known.guess(document.guesses())
        guessed, names = Known(), {name for each in (known, *known.bases) for name in each.guesses}
        guessed.look_for(map(guessed_forms, sorted(names, reverse=True)))
        kept = [_kept(scope, known, guessed, document) for document in documents]
        if scope.settings.upstream == "allow":  # what goes upstream masked has been counted there
            for document in documents:
                self._count(scope, document)
        return kept

    def _scan(self, scope: Scope, request: Request, at: int, documents: dict[int, Document]) -> _Scan:
        is_opening = len(request.parts) <= OPENING_PARTS and request.new_bytes <= INLINE_BYTES
        cache, digest = self._openings if is_opening else self._scans, request.digests[at]
        if (scan := cache.get((*request.keys[at][:2], digest))) is None:  # unless scanned meanwhile
            values = request.unread.get(at) or request.parts[at].values()
            document = documents[at] = self._document(scope, values)
            self._count(scope, document)
            findings = Findings(document.sure, document.detected)
            guesses = tuple(map(guessed_forms, dict.fromkeys(document.guesses())))
            scan = _Scan(digest, findings, tuple(document.lessons()), guesses)
        self._keep(cache, request.keys[at], scan)
        request.scans[at] = scan
        return scan

    def _keep(self, cache: Cache[_Scan], key: tuple[object, ...], scan: _Scan) -> None:
        cache.put((*key[:2], scan.digest), scan, scan.weight())
        cache.put(key, scan, scan.weight())

    def _document(self, scope: Scope, value: Json, findings: Findings | None = None) -> Document:
        detector, wait = self.detector(scope.settings), may_wait()
        if scope.settings.upstream == "allow":
            return Document(value, detector, wait=wait)

        def find(text: str) -> list[Span]:
            if len(text) < LONG_TEXT:
                return detector.find(text, wait=wait)
            key = scope.keys.tenant, scope.settings, hashlib.sha256(text.encode()).digest()
            if (spans := self._texts.get(key)) is None:
                spans = detector.find(text, wait=wait)
                self._texts.put(key, spans, 350 + 150 * len(spans))
            return spans

        return Document(value, detector, find_apart=find, findings=findings)

    def _count(self, scope: Scope, document: Document) -> None:
        if document.detected:
            with self._hits_lock:
                self._hits.update((scope.keys.tenant, span.type) for span in document.detected)


def _left_out(value: Json) -> Json:
    note = f"[left out: over {MOST_VALUES:,} personal values]"
    return {"role": value["role"], "content": note} if isinstance(value, dict) and "role" in value else note


def _echoes(
    history: History, scans: Sequence[_Scan], document: Callable[[int], Document]
) -> dict[int, list[Span]]:
    """Where a guessed name recurs in the model's replies, into which restoring has put it."""
    guessed, done, found = Known(), 0, dict[int, list[Span]]()
    for reply in history.replies:
        if reply.start >= history.settled:
            guessed.look_for([each for scan in scans[done : reply.start] for each in scan.guesses])
            done = reply.start
            for at in reply if guessed.count else ():
                if spans := document(at).recurring(guessed):
                    found[at] = spans
    return found


def _sent(scope: Scope, part: Part, document: Document, spans: list[Span]) -> Sent:
    supplied = {}

    def spell(kind: str, value: str) -> str:
        placeholder = upstream_placeholder(scope.keys, kind, value)
        supplied[placeholder] = value
        return placeholder

    raw = part.form.write(part.raw, document.masked(spans, spell))
    return Sent(spans, Part(raw, message_digest(scope.keys, raw), part.form), supplied)


def _kept(scope: Scope, known: Known, guessed: Known, document: Document) -> Kept:
    spell = functools.partial(stored_placeholder, scope.keys)
    spans = document.spans(known)
    if guessed.count:
        spans = merged([*spans, *document.recurring(guessed)])
    body = encode(document.masked(spans, spell)).decode()
    body = rekeyed(scope.keys, body, functools.partial(known.spelt, scope.keys))
    return Kept(Masked(body), dict(document.lessons()))
