"""What a model request says to a graph: one message, and the conversation before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sluiceway.conversation.messages import INSTRUCTING, Part, text_of
from sluiceway.conversation.values import Object, string
from sluiceway.gateway.http.wire import tag_text
from sluiceway.gateway.llm.request import ModelRequest
from sluiceway.gateway.llm.responses import Responses
from sluiceway.graph.execution.history import PHOTO, with_photo_marks
from sluiceway.graph.runtime import Runtime
from sluiceway.graph.storage.runs import PHOTO_TURNS
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import bad_request

THREAD_HEADER = "x-sluiceway-thread"


@dataclass(frozen=True)
class Turn:
    graph: str
    text: str
    history: list[Object]
    thread: str | None = None
    previous_response: str | None = None
    photos: Sequence[str] = ()
    earlier_photos: Sequence[str] = ()
    pin: str | None = None


def pin_in(headers: Mapping[str, str]) -> str | None:
    return tag_text(headers.get("x-sluiceway-version", "")) or None


async def thread_named(runtime: Runtime, caller: Caller, graph: str, given: str | None) -> str | None:
    """A header's name may be percent-encoded. Release 0.1 stored such a thread as it came, and it goes on."""
    if not given or (name := tag_text(given)) == given:
        return given or None
    return given if await runtime.has_thread(caller, graph, given) else name


def read_turn(graph: str, request: ModelRequest) -> Turn:
    """A graph has its own instructions and tools, so only what the user and the assistant said is kept."""
    body = request.body
    if body.get("n") not in (None, 1):
        raise bad_request("A graph gives one answer, so `n` must be 1.")
    if body.get("background"):
        raise bad_request("To run a graph in the background, use POST /v1/runs with `wait: false`.")
    messages = [each for each in request.messages if each.outline.role not in INSTRUCTING]
    if not messages or messages[-1].outline.role != "user":
        raise bad_request("For a graph, the last message must be the user's.")
    *earlier, last = messages
    parts = last.parts()
    if any(part.kind != "text" and not _photo_in(part) for part in parts):
        raise bad_request(
            "A graph takes text and images, inline or by URL. The last message holds something else."
        )
    text, photos = _words_and_photos(parts)
    if not text.strip():
        raise bad_request("The last message has no text.")
    history: list[Object] = []
    shown: list[list[str]] = []
    for each in earlier:
        said, urls = _words_and_photos(each.parts())
        if each.outline.role in ("user", "assistant") and said:
            history.append({"role": each.outline.role, "content": with_photo_marks(said, len(urls))})
            shown += [urls] * (each.outline.role == "user")
    thread, previous = request.headers.get(THREAD_HEADER) or None, None
    if isinstance(request, Responses):
        thread = thread or string(body, "conversation") or string(body, "conversation", "id")
        previous = string(body, "previous_response_id")
    earlier_photos = [url for urls in shown[-PHOTO_TURNS:] for url in urls]
    return Turn(graph, text, history, thread, previous, photos, earlier_photos, pin_in(request.headers))


def _words_and_photos(parts: list[Part]) -> tuple[str, list[str]]:
    text, photos = text_of(parts), list(filter(None, map(_photo_in, parts)))
    return PHOTO if photos and not text.strip() else text, photos


def _photo_in(part: Part) -> str | None:
    match part.value if part.kind == "other" else None:
        case {"image_url": str(url) | {"url": str(url)}} | {"type": "image", "source": {"url": str(url)}}:
            return url
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return f"data:{kind};base64,{data}"
    return None
