"""Responses requests, read and written."""

from collections.abc import Iterator, Sequence

import msgspec

from sluiceway.conversation.messages import parts_of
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
from sluiceway.conversation.values import Object, string
from sluiceway.gateway.llm.responses import Responses
from sluiceway.gateway.llm.translation import names
from sluiceway.gateway.llm.translation.base import (
    BREAKPOINT,
    MARKS,
    OpenAIWriter,
    Reader,
    custom_arguments,
    joined,
    listed,
    mark_of,
    need,
    optional,
    present,
    role_in,
    unknown,
)
from sluiceway.gateway.llm.translation.chat import filename_of, openai_file, result_parts, results_in
from sluiceway.gateway.llm.translation.losses import Uncarried
from sluiceway.metering.models import Model
from sluiceway.store.errors import bad_request
from sluiceway.store.records.base import Json

ENCRYPTED_REASONING = "reasoning.encrypted_content"
TOOL_SEARCH = "tool_search"
SHORTEST_LIMIT = 16
ITEM_FIELDS = frozenset(
    """type id status role content call_id name namespace arguments parsed_arguments input output summary
    encrypted_content tools execution""".split()  # noqa: SIM905
)


class ResponsesReader(Reader):
    refused = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "preset", "models"), ()),
        **dict.fromkeys(("background", "top_logprobs"), (False,)),
        "multi_agent": ({"enabled": False},),
    }
    spelling = {"effort": "reasoning.effort", "format": "text.format", "max_output": "max_output_tokens"}

    def settings(self, body: Object) -> Settings:
        text, reasoning = (optional(body, name, dict) or {} for name in ("text", "reasoning"))
        included = optional(body, "include", list) or []
        if "message.output_text.logprobs" in included:
            raise Uncarried("include: message.output_text.logprobs")
        if reasoning.get("mode") not in (None, "standard"):
            raise Uncarried("reasoning.mode")
        idle = ["truncation"] * (body.get("truncation") == "disabled")
        idle += ["include"] * (included == [ENCRYPTED_REASONING])
        read = (*idle, "text", "reasoning", "max_output_tokens")
        settings = self.openai_settings(body, text.get("format"), text.get("format"), read)
        self.losses.add_rest(text, ("format", "verbosity"))
        self.losses.add_rest({f"reasoning.{name}": each for name, each in reasoning.items()}, _REASONING)
        settings.max_output, settings.verbosity = body.get("max_output_tokens"), text.get("verbosity")
        settings.effort = optional(reasoning, "effort", str)
        settings.shows_thinking = bool(reasoning.get("summary"))
        return settings

    def functions(self, body: Object) -> Iterator[Function]:
        for holder in (body, *listed(body, "input")):
            yield from self._functions(listed(holder, "tools"), None)

    def turn(self, item: Json) -> Turn:
        if not isinstance(item, dict):
            raise bad_request("`input` must be a string or an array of objects.")
        self.losses.add_rest(item, ITEM_FIELDS)
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message":
                return Turn(role_in(item), [self._part(each) for each in listed(item, "content")])
            case "function_call" | "custom_tool_call" as kind:
                if kind == "function_call":
                    given = optional(item, "arguments", str) or "{}"
                else:
                    given = custom_arguments(need(item, "input", str))
                name = names.flat_name(need(item, "name", str), string(item, "namespace"))
                return Turn("assistant", [ToolCall(need(item, "call_id", str), name, given)])
            case "function_call_output" | "custom_tool_call_output":
                content = [self._part(each) for each in listed(item, "output")]
                return Turn("user", [ToolResult(need(item, "call_id", str), content)])
            case "reasoning":
                text = "".join(part.value for part in parts_of(item) if part.kind == "thinking")
                return Turn("assistant", [Thinking(text, string(item, "encrypted_content") or "")])
            case "tool_search_call" if item.get("execution") == "client":
                given = msgspec.json.encode(item.get("arguments") or {}).decode()
                return Turn("assistant", [ToolCall(need(item, "call_id", str), TOOL_SEARCH, given)])
            case "tool_search_output" if item.get("execution") == "client":  # `functions` reads its tools
                found = ", ".join(each.name for each in self._functions(listed(item, "tools"), None))
                said = Text(f"These tools are now available: {found or 'none'}.")
                return Turn("user", [ToolResult(need(item, "call_id", str), [said])])
            case "additional_tools":
                return Turn("system", [])
            case "web_search_call":  # a note that a search ran, without what it found
                self.losses.add("web_search_call")
                return Turn("assistant", [])
            case kind:
                raise unknown({"type": kind}, "input")

    def _functions(self, tools: list[Object], namespace: Object | None) -> Iterator[Function]:
        for tool in tools:
            match tool.get("type"):
                case "function" | "custom" as kind:
                    read = self.function if kind == "function" else self.custom_function
                    function = read(tool, namespace=(namespace and need(namespace, "name", str)) or None)
                    if about := string(namespace, "description"):
                        function.description = f"{function.description}\n\n{about}".strip()
                    yield function
                case "namespace" if namespace is None:
                    yield from self._functions(listed(tool, "tools"), tool)
                case "tool_search" if tool.get("execution") == "client":
                    function = self.function(tool | {"name": TOOL_SEARCH, "execution": None})
                    function.called.is_search = True
                    yield function
                case "web_search" if "external_web_access" in tool:  # as Codex offers it, unasked
                    self.losses.add("web_search")
                case _:
                    raise unknown(tool, "tools")

    def _part(self, part: Object) -> Text | Attachment:
        sources = ("image_url", "file_id", "file_data", "file_url", "filename")
        self.losses.add_rest(part, ("type", "text", "refusal", "detail", "parsed", *sources, *MARKS))
        match part.get("type"):
            case "text" | "input_text" | "output_text":
                return Text(need(part, "text", str), cache=mark_of(part))
            case "refusal":
                return Declined(need(part, "refusal", str))
            case "input_image":
                file_id = string(part, "file_id")
                url = None if file_id else need(part, "image_url", str)
                return Attachment(True, url, file_id, detail=string(part, "detail"), cache=mark_of(part))
            case "input_file":
                self.losses.update(["detail"] * (part.get("detail") not in (None, "auto")))
                return openai_file(part, string(part, "file_data") or string(part, "file_url"), part)
        raise unknown(part, "content")


_REASONING = ("reasoning.effort", "reasoning.summary", "reasoning.mode")


class ResponsesWriter(OpenAIWriter):
    api = Responses
    longest_id = 64

    def settings(self, settings: Settings, model: Model, may_think: bool) -> Object:
        if settings.stop:
            raise Uncarried(self.spelled("stop"))
        body, output, limit = self.shared_settings(settings, model), settings.format, settings.max_output
        if limit is not None and limit < SHORTEST_LIMIT:
            self.drop("max_output")
        forced = settings.forced_tool and {"type": "function", "name": settings.forced_tool}
        text: Object = {"verbosity": settings.verbosity}
        if output and output.schema is None:
            text["format"] = {"type": "json_object"}
        elif output:
            text["format"] = {"type": "json_schema", **self.json_schema(output)}
        summary = "auto" if settings.shows_thinking and not model.never_reasons else None
        body |= {
            "max_output_tokens": None if limit is None else max(limit, SHORTEST_LIMIT),
            "tool_choice": forced or settings.tool_choice,
            "text": present(text) or None,
            "reasoning": present({"effort": settings.effort, "summary": summary}) or None,
            "store": False,  # the caller could never read it, nor delete it
            "include": None if model.never_reasons else [ENCRYPTED_REASONING],
        }
        return present(body)

    def function(self, function: Function) -> Object:
        self.unmarked([function])
        return {"type": "function", "strict": False, **self.described(function)}  # here strict is the default

    def instructions(self, texts: Sequence[Text]) -> tuple[str, Json]:
        if any(each.cache and each.cache.field == BREAKPOINT for each in texts):
            return "input", self._content(texts)
        self.unmarked(texts)
        return "instructions", joined(texts)

    def assistant(self, blocks: Sequence[Block]) -> Iterator[Object]:
        self.unmarked(blocks)
        for block in blocks:
            match block:
                case Text() if block.text:
                    yield {"type": "message", "role": "assistant", "content": block.text}
                case ToolCall():
                    call = {"call_id": self.call_id(block.id), "name": block.name, "arguments": block.text}
                    yield {"type": "function_call", **call}
                case Thinking() if (item := self.signed(block)) and not isinstance(blocks[-1], Thinking):
                    yield item  # OpenAI refuses one that nothing follows
                case Thinking():
                    self.losses.add("thinking")
                case Attachment() | ToolResult():
                    raise Uncarried("content", "An assistant's message can hold no image, file or result.")

    def user(self, turns: Sequence[Turn]) -> Iterator[Object]:
        for result in results_in(turns):
            texts, files = result_parts(result)
            parts = self._content([*texts, *files])
            is_plain = all(each["type"] == "input_text" and len(each) == 2 for each in parts)
            output = joined(texts) if is_plain else [each for each in parts if each.get("text") != ""]
            yield {"type": "function_call_output", "call_id": self.call_id(result.id), "output": output}
        for turn in turns:
            if blocks := [each for each in turn.blocks if not isinstance(each, ToolResult)]:
                yield {"type": "message", "role": turn.role, "content": self._content(blocks)}

    def _content(self, blocks: Sequence[Block]) -> list[Object]:
        return [present(self._part(each)) | self.mark(each) for each in blocks]

    def _part(self, block: Block) -> Object:
        match block:
            case Text():
                return {"type": "input_text", "text": block.text}
            case Attachment(is_image=True):
                source = {"image_url": block.url, "file_id": block.file_id}
                return {"type": "input_image", **source, "detail": block.detail or "auto"}
            case Attachment(url=str(url)) if url.startswith("data:"):
                return {"type": "input_file", "file_data": url, "filename": filename_of(block)}
            case Attachment():
                return {"type": "input_file", "file_url": block.url, "file_id": block.file_id}
        raise bad_request("A user's message can hold no thinking and no tool call.")
