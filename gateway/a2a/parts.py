"""Where user data sits in A2A's messages and artifacts."""

import base64
import contextlib
import itertools
import mimetypes

import msgspec

from sluiceway.conversation.values import Object, field, objects, string
from sluiceway.gateway.a2a.dialects import Dialect
from sluiceway.gateway.a2a.request import PUSH_HOLDERS, Request
from sluiceway.gateway.pipeline.slots import Slot
from sluiceway.redaction.placeholders import PLACEHOLDER
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json

_UNREAD = frozenset(
    """id taskid contextid messageid referencetaskids configid pushnotificationconfigid parent role kind
    extensions mediatype mimetype raw bytes filewithbytes historylength pagesize pagetoken status
    statustimestampafter acceptedoutputmodes""".split()  # noqa: SIM905
)
"""Ids, settings and base64. Everything else is user data, so that a new field is masked too."""


def slots_of(request: Request) -> list[Slot]:
    slots: list[Slot] = []
    for holder in request.holders():
        _gather(holder, slots, {"name", "url", "token", "authentication", *PUSH_HOLDERS})
    swapped = {(id(at), key) for at, key in request.threads()}  # for ids of the gateway's own
    return [slot for slot in slots if (id(slot.holder), slot.key) not in swapped]


def _gather(holder: Object, slots: list[Slot], unread: set[str]) -> None:
    if file := _TextFile.at(holder):
        slots.append(Slot(file, file.key))
    for key, value in holder.items():
        if key in unread or key.replace("_", "").lower() in _UNREAD or _is_inline_file(key, value):
            continue
        if key in ("message", "file") and isinstance(value, dict):
            _gather(value, slots, set())
        elif key in ("parts", "content") and isinstance(value, list):
            slots += [Slot(value, at) for at, part in enumerate(value) if not isinstance(part, dict)]
            for part in objects(value):
                _gather(part, slots, set())
        elif key == "metadata" and isinstance(value, dict):
            slots += [Slot(value, name, keyed=True) for name in value]
        else:  # a file's `name` is not a person's
            slots.append(Slot(holder, key, keyed=key not in ("text", "data", "name")))


class _TextFile:
    """The holder of a text file in base64, which is read and written as the text itself."""

    def __init__(self, holder: Object, key: str) -> None:
        self.key = key
        self._holder = holder
        self._text = base64.urlsafe_b64decode(holder[key] + "==").decode()
        self._is_twice_encoded = False
        if key not in ("raw", "bytes"):  # as a2a-sdk sends it over 0.3's REST binding
            with contextlib.suppress(ValueError):
                self._text = base64.b64decode(self._text, validate=True).decode()
                self._is_twice_encoded = True

    @classmethod
    def at(cls, holder: Object) -> "_TextFile | None":
        named = {key.replace("_", "").lower(): key for key, value in holder.items() if isinstance(value, str)}
        kind = "".join(holder[named[each]] for each in ("mediatype", "mimetype") if each in named).lower()
        if kind.startswith("text/") or "json" in kind:
            for name in named.keys() & {"raw", "bytes", "filewithbytes"}:
                try:
                    return cls(holder, named[name])
                except ValueError:
                    message = "A text file cannot be masked unless it is UTF-8 (rule pii.upstream)."
                    raise Refusal(403, "pii_blocked", message, rule="pii.upstream") from None
        return None

    def __getitem__(self, key: str) -> str:
        return self._text

    def __setitem__(self, key: str, text: str) -> None:
        data = base64.b64encode(text.encode())
        self._holder[key] = (base64.b64encode(data) if self._is_twice_encoded else data).decode()


def _is_inline_file(key: str, value: Json) -> bool:
    is_address = key in ("url", "uri", "fileWithUri") and isinstance(value, str)
    return is_address and value.startswith("data:") and ";base64," in value[:100]


def parts_of(holder: Json) -> list[Object]:
    """Of a message or an artifact."""
    return list(objects(field(holder, "parts") or field(holder, "content")))


def is_text(part: Object) -> bool:
    return isinstance(part.get("text"), str)


def text_of(parts: list[Object], between: str = "\n") -> str:
    """Data comes as JSON and a file as its name or address. Runs of text are joined by `between`."""
    return "\n".join(
        between.join(part["text"] for part in run) if is_run_of_text else "\n".join(map(_described, run))
        for is_run_of_text, run in itertools.groupby(parts, is_text)
    )


def data_of(part: Object) -> Json:
    """0.3's REST binding wraps data once more."""
    data = part["data"]
    return data["data"] if isinstance(data, dict) and list(data) == ["data"] and "kind" not in part else data


def photo_in(part: Object) -> str | None:
    """The URL of a part that is an image."""
    file = part["file"] if isinstance(part.get("file"), dict) else part
    url, data, kind = (
        next(filter(None, (string(file, key) for key in keys)), "")
        for keys in (
            ("url", "uri", "fileWithUri"),
            ("raw", "bytes", "fileWithBytes"),
            ("mediaType", "mimeType"),
        )
    )
    kind = kind or mimetypes.guess_type(string(file, "filename") or string(file, "name") or url)[0] or ""
    if not (kind.startswith("image/") and (url or data)):
        return None
    if "fileWithBytes" in file:  # a2a-sdk encodes it twice. No image is itself valid base64
        with contextlib.suppress(ValueError):
            base64.b64decode(inner := base64.b64decode(data), validate=True)
            data = inner.decode()
    return url or f"data:{kind};base64,{data.replace('-', '+').replace('_', '/')}"


def photo_part(url: str, dialect: Dialect) -> Object:
    is_inline = url.startswith("data:")
    kind = mimetypes.guess_type(url[:2000].partition("?")[0])[0] or "image/*"
    source = url.partition(",")[2] if is_inline else url
    if not dialect.legacy:
        return {"raw" if is_inline else "url": source, "mediaType": kind}
    if dialect.has_kinds:
        return {"kind": "file", "file": {"bytes" if is_inline else "uri": source, "mimeType": kind}}
    source = base64.b64encode(source.encode()).decode() if is_inline else source  # as a2a-sdk reads it
    return {"file": {"fileWithBytes" if is_inline else "fileWithUri": source, "mimeType": kind}}


def _described(part: Object) -> str:
    if "data" in part:
        return msgspec.json.encode(data_of(part)).decode()
    file = part["file"] if isinstance(part.get("file"), dict) else part
    keys = ("url", "uri", "fileWithUri", "filename", "name")
    names = (str(file[key]) for key in keys if file.get(key) and not _is_inline_file(key, file[key]))
    return f"[file {next(names, 'with no name')}]"


def mend(parts: list[Object]) -> bool:
    """Move each placeholder that spans text parts into the first, so that it can be restored.

    A stored task keeps a streamed artifact in the pieces that it came in. Returns whether any moved.
    """
    texts = [part for part in parts if is_text(part)]
    whole = "".join(part["text"] for part in texts)
    moved = {
        at: found.end()
        for found in PLACEHOLDER.finditer(whole)
        for at in range(found.start() + 1, found.end())
    }
    ends = list(itertools.accumulate(len(part["text"]) for part in texts))
    if moved.keys().isdisjoint(ends):
        return False
    edges = itertools.pairwise([0, *(moved.get(end, end) for end in ends)])
    for part, (start, end) in zip(texts, edges, strict=True):
        part["text"] = whole[start:end]
    return True
