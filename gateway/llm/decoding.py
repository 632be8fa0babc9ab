"""What the model APIs share in reading a reply."""

from multidict import MultiMapping

from sluiceway.conversation.values import Object, field
from sluiceway.gateway.pipeline.contract import Decoder
from sluiceway.gateway.upstreams.client import UpstreamFailure
from sluiceway.metering.usage import Usage
from sluiceway.store.records.base import Json

_ANSWERS = ("choices", "content", "output", "usage")
_STATUSES = {
    "overloaded": 529,
    **dict.fromkeys(("rate_limit", "too_many", "exhausted", "quota", "throttl"), 429),
    **dict.fromkeys(("authentication", "api_key"), 401),
    "permission": 403,
    "not_found": 404,
    **dict.fromkeys(("server_error", "api_error"), 500),
    **dict.fromkeys(("invalid", "context_length", "filter", "policy", "inspection", "tool_use_failed"), 400),
}
"""By a word in an error's type or code."""


class ModelDecoder(Decoder):
    has_content = False
    usage: Usage | None = None
    usage_report: Json = None
    """As the provider wrote it."""
    usage_is_partial = False
    """The input was reported, but the stream ended before the output was."""
    model: str | None = None
    served_model: str | None = None
    """Azure's Responses name a deployment in the body, and the model in a header."""
    is_replayed = False
    """OpenRouter answered from its cache of whole replies, which is free."""
    tier: str | None = None
    is_final = False
    """A response that the provider stores has reached its end."""
    is_unfinished = False
    """The provider goes on working, and will report the usage when the reply is retrieved."""
    must_answer = False
    """A reply with nothing in it is the upstream's failure."""
    _was_mended = False
    """The latest event has been given something that SDKs cannot do without."""

    def __init__(self) -> None:
        self._issued: list[str] = []
        self._tools_called: list[str] = []

    def read_headers(self, headers: MultiMapping[str]) -> None:
        self.served_model = headers.get("x-ms-served-model")
        self.is_replayed = headers.get("x-openrouter-cache-status") == "HIT"

    def read_other(self, data: bytes, is_whole_body: bool) -> None:
        if is_whole_body:
            raise UpstreamFailure(
                502, "upstream_broken", "The upstream's reply is not a JSON object. Check its URL."
            )

    def is_empty(self, body: Object) -> bool:
        has_any = self.error or self.finish_reason or self.response_id
        return self.must_answer and not (has_any or any(map(body.get, _ANSWERS)))

    def rewrite(self, value: Object) -> bool:
        was_mended, self._was_mended = self._was_mended, False
        return was_mended

    def take_unauthorized(self) -> tuple[list[str], list[str]]:
        """The ids that the upstream has made, and the tools that it has called, since the last time."""
        taken, self._issued, self._tools_called = (self._issued, self._tools_called), [], []
        self.needs_authorizing = False
        return taken

    def _issue(self, *ids: str | None) -> None:
        self._issued += filter(None, ids)
        self.needs_authorizing |= bool(self._issued)

    def _call_tool(self, name: str) -> None:
        self._tools_called.append(name)
        self.needs_authorizing = self.has_content = self.has_calls = True

    def _read_bare_error(self, event: Object) -> None:
        """DashScope's has no envelope, without which OpenAI's SDKs would pass over it."""
        if event.get("code") and event.get("message") and not self.error:
            self._fail(error := {"code": event["code"], "message": event["message"]})
            event |= {"type": "error", "error": error}
            self._was_mended = True

    def _fail(self, error: Json) -> None:
        """Note an error that came under a success status, and the status that it stands for."""
        self.error, self.has_ended, self.finish_reason = "upstream_error", True, "error"
        said = [str(field(error, name)).lower() for name in ("code", "status", "status_code", "type")]
        stated = (int(each) for each in said if len(each) == 3 and each.isdecimal() and "4" <= each < "6")
        worded = (status for word, status in _STATUSES.items() if any(word in each for each in said))
        self.error_status = next(stated, None) or next(worded, 502)


def index_of(item: Object, otherwise: int = 0) -> int:
    index = item.get("index")
    return index if isinstance(index, int) else otherwise
