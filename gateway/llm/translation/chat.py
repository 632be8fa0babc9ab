"""Chat completions requests, read and written."""

import itertools
from collections.abc import Iterator, Sequence

from sluiceway.conversation.prompts import (
    Attachment,
    Block,
    Declined,
    Function,
    Settings,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Turn,
)
from sluiceway.conversation.values import Object, field, objects, string
from sluiceway.gateway.llm import signatures
from sluiceway.gateway.llm.chat import Chat
from sluiceway.gateway.llm.translation import names
from sluiceway.gateway.llm.translation.base import (
    MARKS,
    OpenAIWriter,
    Reader,
    custom_arguments,
    effort_for,
    joined,
    listed,
    mark_of,
    need,
    optional,
    present,
    role_in,
    texts_in,
    unknown,
)
from sluiceway.gateway.llm.translation.losses import Uncarried
from sluiceway.metering.models import Model
from sluiceway.metering.providers import NEW_LIMIT, OLD_LIMIT
from sluiceway.store.errors import bad_request
from sluiceway.store.records.base import Json

REPLY_TO_RESULTS = {"role": "assistant", "content": "I have the results."}
MESSAGE_FIELDS = frozenset(
    {"role", "content", "tool_calls", "tool_call_id", "refusal", "parsed", *MARKS}
    | {"reasoning", "reasoning_content", "reasoning_details"}
)
PROVIDERS_OWN = """enable_search search_parameters plugins enable_code_interpreter models preset agent_id
    cached_content cachedContent extra_body grammar json_schema structured_outputs guided_json guided_regex
    guided_choice guided_grammar continue_final_message documents provider""".split()  # noqa: SIM905


class ChatReader(Reader):
    refused = {
        **dict.fromkeys(("n", "best_of"), (1,)),
        **dict.fromkeys(("logprobs", "top_logprobs", "echo", *PROVIDERS_OWN), (False,)),
        **dict.fromkeys(("audio", "logit_bias", "functions", "function_call"), ()),
        "modalities": (["text"],),
    }
    spelling = {"effort": "reasoning_effort", "format": "response_format", "max_output": "max_tokens"}

    def settings(self, body: Object) -> Settings:
        if body.get("web_search_options") is not None:  # an empty one turns the search on
            raise Uncarried("web_search_options")
        limits, output = Chat.output_limit_fields, body.get("response_format")
        penalties = [name for name in ("frequency_penalty", "presence_penalty") if not body.get(name)]
        read = (
            *limits,
            *penalties,
            "response_format",
            "stop",
            "reasoning_effort",
            "verbosity",
            "stream_options",
        )
        # OpenRouter's and LiteLLM's ways to ask for thinking
        effort = string(body, "reasoning", "effort") or effort_for(field(body, "thinking", "budget_tokens"))
        read += ("reasoning", "thinking") if effort else ()
        settings = self.openai_settings(body, output, field(output, "json_schema"), read)
        settings.max_output = next((body[name] for name in limits if (body.get(name) or -1) > 0), None)
        settings.stop = [stop] if (stop := string(body, "stop")) else optional(body, "stop", list)
        settings.effort = optional(body, "reasoning_effort", str) or effort
        settings.verbosity = body.get("verbosity")
        return settings

    def functions(self, body: Object) -> Iterator[Function]:
        for tool in (tool for each in (body, *listed(body, "messages")) for tool in listed(each, "tools")):
            if (kind := tool.get("type", "function")) not in ("function", "custom"):
                raise unknown(tool, "tools")
            read = self.function if kind == "function" else self.custom_function
            function = read(need(tool, kind, dict))
            function.cache = function.cache or mark_of(tool)
            self.losses.add_rest(tool, ("type", kind, *MARKS))
            yield function

    def turn(self, message: Json) -> Turn:
        for name in ("audio", "function_call", "prefix", "partial"):  # the last two continue a reply
            if message.get(name):
                raise Uncarried(f"messages[].{name}")
        is_result = message.get("role") == "tool"
        self.losses.add_rest(message, MESSAGE_FIELDS | {"name"} if is_result else MESSAGE_FIELDS)
        content = [self._part(each) for each in listed(message, "content")]
        blocks: list[Block] = [*content]
        if is_result:
            blocks = [ToolResult(need(message, "tool_call_id", str), content)]
        elif message.get("role") == "assistant":
            refusal = [Declined(said)] if (said := string(message, "refusal")) else []
            calls = map(self._call, listed(message, "tool_calls"))
            blocks = [*_thinking(message), *content, *refusal, *calls]
        if blocks and (mark := mark_of(message)):
            blocks[-1].cache = mark
        return Turn("user" if is_result else role_in(message), blocks)

    def _part(self, part: Object) -> Text | Attachment:
        kind, cache = string(part, "type") or "text", mark_of(part)
        self.losses.add_rest(part, ("type", kind, *MARKS))
        match kind:
            case "text":
                return Text(need(part, "text", str), cache=cache)
            case "refusal":
                return Declined(need(part, "refusal", str))
            case "image_url":
                url = string(part, "image_url") or need(part.get("image_url"), "url", str)
                return Attachment(True, url, detail=string(part, "image_url", "detail"), cache=cache)
            case "file":
                file = need(part, "file", dict)
                return openai_file(file, optional(file, "file_data", str), part)
        raise unknown(part, "content")

    def _call(self, call: Object) -> ToolCall:
        self.losses.add_rest(call, ("id", "type", "function", "custom", "index", *MARKS))
        if custom := optional(call, "custom", dict):
            name, given = need(custom, "name", str), custom_arguments(need(custom, "input", str))
        else:
            name = need(call.get("function"), "name", str)
            given = optional(call["function"], "arguments", str) or "{}"
        return ToolCall(need(call, "id", str), names.flat_name(name), given, cache=mark_of(call))


class ChatWriter(OpenAIWriter):
    api = Chat
    longest_id = 40

    def settings(self, settings: Settings, model: Model, may_think: bool) -> Object:
        body, output, provider = self.shared_settings(settings, model), settings.format, self.provider
        # Qwen refuses the newer name with a limit that is not above its thinking budget.
        limit = OLD_LIMIT if provider.thinking_limit else provider.output_limits[0]
        body[NEW_LIMIT if model.needs_new_limit else limit] = settings.max_output
        forced = settings.forced_tool and {"type": "function", "function": {"name": settings.forced_tool}}
        body |= {"tool_choice": forced or settings.tool_choice, "reasoning_effort": settings.effort}
        body |= {"stop": settings.stop or None, "verbosity": settings.verbosity}
        if output and output.schema is None:
            body["response_format"] = {"type": "json_object"}
        elif output:
            body["response_format"] = {"type": "json_schema", "json_schema": self.json_schema(output)}
        body = present(body)
        if not provider.follows_openai:  # several refuse a field that they do not know
            if "moderation" in body:
                raise Uncarried("moderation")
            unknown_there = body.keys() & {*settings.openai, "verbosity", *provider.refuses}
            self.drop(*unknown_there)
            body = {name: body[name] for name in body if name not in unknown_there}
        elif not body.get("store") and body.pop("metadata", None):  # it describes a stored completion
            self.drop("metadata")
        return body

    def function(self, function: Function) -> Object:
        return {"type": "function", "function": self.described(function), **self.mark(function)}

    def instructions(self, texts: Sequence[Text]) -> tuple[str, Json]:
        return "messages", self._content(texts)

    def assistant(self, blocks: Sequence[Block]) -> Iterator[Object]:
        """One message, since each call has to be answered before the next message."""
        if any(isinstance(each, Attachment | ToolResult) for each in blocks):
            raise Uncarried("content", "An assistant's message can hold no image, file or result.")
        texts = [each for each in blocks if isinstance(each, Text) and each.text]
        calls = [each for each in blocks if isinstance(each, ToolCall)]
        thoughts = [each for each in blocks if isinstance(each, Thinking)]
        message: Object = {"role": "assistant", "content": self._content(texts) if texts else None}
        signed: Object = {}
        for each in thoughts:
            signed |= (opened := self.signed(each)) or {}
            if not opened and each.signature not in ("", signatures.PREFIX):
                self.losses.add("signature")
        if thought := "\n\n".join([each.text for each in thoughts if each.text]):
            if self.provider.reasoning_field:
                message[self.provider.reasoning_field] = thought
            else:
                self.losses.add("thinking")
        if "reasoning_details" in signed:
            message["reasoning_details"] = signed["reasoning_details"]
        if calls:
            extras = signed.get("extra_content") or [None] * len(calls)
            message["tool_calls"] = list(
                map(self._call, calls, itertools.chain(extras, itertools.repeat(None)))
            )
            signatures.add_required_thinking(message, self.provider.thinking_with_calls)
        if texts or calls:
            yield message
        elif thoughts:
            self.losses.add("thinking")

    def user(self, turns: Sequence[Turn]) -> Iterator[Object]:
        """Results come first, and take only text. Many chat templates refuse two user messages in a row."""
        said: list[Block] = []
        results = results_in(turns)
        for result in results:
            texts, files = result_parts(result)
            if files:
                texts.append(Text("The next message has this result's images or files."))
                said += [Text(f"From the result of {self.call_id(result.id)}:"), *files]
            yield {"role": "tool", "tool_call_id": self.call_id(result.id), "content": self._content(texts)}
        for turn in turns:
            if turn.role == "system" and self.provider.follows_openai:
                yield from self._message("user", said)
                yield from self._message("system", texts_in(turn.blocks))
                said = []
            elif turn.role == "system":
                said += self.late_instructions(turn)
            else:
                said += [each for each in turn.blocks if not isinstance(each, ToolResult)]
        if said and results and self.provider.needs_reply_to_results:
            yield dict(REPLY_TO_RESULTS)
        yield from self._message("user", said)

    def _message(self, role: str, blocks: Sequence[Block]) -> list[Object]:
        return [{"role": role, "content": self._content(blocks)}] if blocks else []

    def _content(self, blocks: Sequence[Block]) -> Json:
        """A plain text wherever it can be, which is all that some servers take."""
        parts = [self._part(each) for each in blocks]
        is_plain = all(each["type"] == "text" and len(each) == 2 for each in parts)
        return joined(texts_in(blocks)) if is_plain else parts

    def _part(self, block: Block) -> Object:
        match block:
            case Text():
                part: Object = {"type": "text", "text": block.text}
            case Attachment(is_image=True, url=str(url)):
                part = {"type": "image_url", "image_url": present({"url": url, "detail": block.detail})}
            case Attachment(is_image=False, file_id=str(file_id)):
                part = {"type": "file", "file": {"file_id": file_id}}
            case Attachment(is_image=False, url=str(url)) if url.startswith("data:"):
                part = {"type": "file", "file": {"file_data": url, "filename": filename_of(block)}}
            case Attachment():
                raise Uncarried("file_id" if block.is_image else "url", "Send the data itself.")
            case _:
                raise bad_request("A user's message can hold no thinking and no tool call.")
        return part | self.mark(block)

    def _call(self, call: ToolCall, extra_content: Json) -> Object:
        self.unmarked([call])
        function = {"name": call.name, "arguments": call.text}
        written = {"id": self.call_id(call.id), "type": "function", "function": function}
        return present(written | {"extra_content": extra_content})  # Gemini's signature


def openai_file(file: Object, url: str | None, part: Object) -> Attachment:
    file_id = optional(file, "file_id", str)
    if not (url or file_id):
        raise bad_request("A file needs `file_data` or `file_id`.")
    if url and ":" not in url[:10]:  # bare base64
        url = f"data:application/pdf;base64,{url}"
    return Attachment(False, url, file_id, string(file, "filename"), cache=mark_of(part))


def filename_of(file: Attachment) -> str:
    """OpenAI requires one."""
    return file.filename or "document.pdf"


def results_in(turns: Sequence[Turn]) -> list[ToolResult]:
    return [each for turn in turns for each in turn.blocks if isinstance(each, ToolResult)]


def result_parts(result: ToolResult) -> tuple[list[Text], list[Attachment]]:
    """OpenAI's APIs have no flag for a failure, so the text says it."""
    texts = [Text(each.text, cache=each.cache) for each in result.content if isinstance(each, Text)] or [
        Text()
    ]
    texts[0].text = "Error: " * result.is_error + texts[0].text
    texts[-1].cache = result.cache or texts[-1].cache
    return texts, [each for each in result.content if isinstance(each, Attachment)]


def _thinking(message: Object) -> list[Thinking]:
    details = objects(message.get("reasoning_details"))
    signed = filter(None, (string(each, "data") or string(each, "signature") for each in details))
    text = string(message, "reasoning_content") or string(message, "reasoning") or ""
    thoughts = [Thinking(signature=each) for each in signed] or [Thinking()] * bool(text)
    for first in thoughts[:1]:
        first.text = text
    return thoughts
