"""A reply as it arrives: fragments of text, and the reason that it ends."""

from collections.abc import Hashable
from typing import Literal

import msgspec

from sluiceway.conversation.values import Object

DeltaKind = Literal["text", "thinking", "refusal", "arguments", "other"]
FinishReason = Literal["stop", "length", "tool_call", "content_filter", "error"]
"""As OpenTelemetry's conventions name them."""

_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("length", "max_tokens", "incomplete", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("max_output_tokens", "model_length", "repetition"), "length"),  # the last is vLLM's
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "tool_call"),
    **dict.fromkeys(("content_filter", "refusal", "sensitive"), "content_filter"),
    **dict.fromkeys(("safety", "recitation", "prohibited_content", "blocklist", "spii"), "content_filter"),
    **dict.fromkeys(("error", "failed", "abort", "network_error", "insufficient_system_resource"), "error"),
    # Gemini's and Anthropic's words for a reply that must not be acted on.
    **dict.fromkeys(("function_call_filter", "malformed_function_call"), "error"),
    "schema_enforcement_failed": "error",
}


class Delta(msgspec.Struct, gc=False):
    """A fragment of text, at `holder[key]` in its event, so that it can be changed where it is."""

    kind: DeltaKind
    channel: Hashable
    """Fragments of one channel join into one text."""
    holder: Object
    key: str

    @property
    def text(self) -> str:
        return str(self.holder[self.key])


class PlainText(msgspec.Struct, gc=False):
    """Where the text went of an event that said nothing else."""

    key: str
    fragments: list[str]


def finish_reason(stated: str, has_calls: bool) -> FinishReason:
    """Some servers say `stop` after a tool call. Gemini adds a cause, as in `content_filter: OTHER`."""
    return _FINISH_REASONS.get(stated.partition(":")[0].lower()) or ("tool_call" if has_calls else "stop")
