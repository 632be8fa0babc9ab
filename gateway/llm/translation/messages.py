"""Messages requests, read and written."""

import base64
import contextlib
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from sluiceway.conversation.messages import arguments_object
from sluiceway.conversation.prompts import (
    Attachment,
    Block,
    Function,
    OutputFormat,
    Settings,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Turn,
)
from sluiceway.conversation.values import Object, count, field, string
from sluiceway.gateway.llm.messages import Messages
from sluiceway.gateway.llm.tools import anthropic_definitions
from sluiceway.gateway.llm.translation import names
from sluiceway.gateway.llm.translation.base import (
    CONTROL,
    THINKING_BUDGETS,
    Reader,
    Writer,
    effort_for,
    listed,
    mark_of,
    need,
    number,
    optional,
    present,
    role_in,
    unknown,
)
from sluiceway.gateway.llm.translation.losses import Uncarried
from sluiceway.gateway.llm.translation.schemas import for_anthropic
from sluiceway.metering.models import Model
from sluiceway.store.errors import bad_request
from sluiceway.store.records.base import Json

SMALLEST_BUDGET = 1024
BILLING_NOTE = "x-anthropic-billing-header:"
"""Claude Code begins its instructions with it. It varies, and so would defeat another provider's cache."""
SETTINGS = frozenset(
    """model stream max_tokens temperature top_p stop_sequences tool_choice thinking output_config
    output_format metadata cache_control""".split()  # noqa: SIM905
)
BLOCK_FIELDS = frozenset(
    """type text source title context thinking signature data id name input caller tool_use_id content
    is_error status tool_name tool parsed_output cache_control""".split()  # noqa: SIM905
)


class MessagesReader(Reader):
    refused = {
        **dict.fromkeys(("container", "mcp_servers", "thread", "fallbacks", "resumption", "preset"), ()),
        "models": (),
        "inference_geo": ("global",),
    }
    spelling = {
        "stop": "stop_sequences",
        "effort": "thinking",
        "max_output": "max_tokens",
        "user": "metadata.user_id",
    }

    def settings(self, body: Object) -> Settings:
        self.losses.add_rest(
            body, SETTINGS | {"service_tier"} if body.get("service_tier") == "auto" else SETTINGS
        )
        config, choice = (optional(body, name, dict) or {} for name in ("output_config", "tool_choice"))
        self.losses.add_rest(config, ("effort", "format"))
        output = config.get("format") or body.get("output_format")
        settings = Settings(
            max_output=body.get("max_tokens"),
            temperature=number(body, "temperature"),
            top_p=number(body, "top_p"),
            stop=optional(body, "stop_sequences", list),
            parallel_calls=False if choice.get("disable_parallel_tool_use") else None,
            format=OutputFormat(need(output, "schema", dict), strict=True) if output else None,
            effort=self._effort(optional(body, "thinking", dict) or {}, optional(config, "effort", str)),
            shows_thinking=field(body, "thinking", "display") == "summarized"
            or field(body, "thinking", "type") == "enabled",
            user=string(body, "metadata", "user_id"),
            cache_control=optional(body, CONTROL, dict),
        )
        match choice.get("type"):
            case None | "auto" | "none" as kind:
                settings.tool_choice = kind
            case "any":
                settings.tool_choice = "required"
            case "tool":
                settings.forced_tool = names.flat_name(need(choice, "name", str))
            case _:
                raise Uncarried("tool_choice")
        return settings

    def functions(self, body: Object) -> Iterator[Function]:
        for tool in anthropic_definitions(body):
            if tool.get("type") not in (None, "custom"):
                raise unknown(tool, "tools")
            yield self.function(tool, "input_schema")

    def turn(self, message: Json) -> Turn:
        self.losses.add_rest(message, ("role", "content"))
        return Turn(role_in(message), self._blocks(message))

    def _effort(self, thinking: Object, effort: str | None) -> str | None:
        """Only the three levels that every reasoning model takes. None of them turns thinking off."""
        if thinking.get("type") in ("disabled", "between_tools"):
            self.losses.add("thinking")
            return "low" if effort else None
        if effort in ("xhigh", "max"):
            self.losses.add("effort")
            return "high"
        default = "high" if thinking.get("type") == "adaptive" else None  # Anthropic's own
        return effort or effort_for(thinking.get("budget_tokens")) or default

    def _blocks(self, holder: Object) -> list[Block]:
        blocks: list[Block] = []
        for given in listed(holder, "content"):
            self.losses.add_rest(given, BLOCK_FIELDS)
            blocks += self._read(given)
            if blocks and (mark := mark_of(given)):
                blocks[-1].cache = mark
        return blocks

    def _read(self, block: Object) -> Iterable[Block]:
        match block.get("type"):
            case "text" if need(block, "text", str).startswith(BILLING_NOTE) and "\n" not in block["text"]:
                self.losses.add(BILLING_NOTE[:-1])
                return ()
            case "text":
                return [Text(block["text"])]
            case "image" | "document":
                return self._attachment(block, need(block, "source", dict))
            case "thinking" | "redacted_thinking":
                signature = string(block, "signature") or string(block, "data")
                return [Thinking(string(block, "thinking") or "", signature or "")]
            case "tool_use":
                given = msgspec.json.encode(need(block, "input", dict)).decode()
                return [ToolCall(need(block, "id", str), names.flat_name(need(block, "name", str)), given)]
            case "tool_result":
                inner = self._blocks(block)
                if len(content := [each for each in inner if isinstance(each, Text | Attachment)]) < len(
                    inner
                ):
                    raise bad_request("A `tool_result` can hold only text, images and documents.")
                has_failed = bool(block.get("is_error")) or block.get("status") == "failed"
                return [ToolResult(need(block, "tool_use_id", str), content, has_failed)]
            case "search_result":
                heading = Text(f"{need(block, 'title', str)} ({need(block, 'source', str)})")
                return [heading, *self._blocks(block)]
            case "tool_reference" | "tool_addition":  # every tool is offered from the start
                tool = field(block, "tool", "definition") or block.get("tool")
                name = string(block, "tool_name") or need(tool, "name", str)
                return [Text(f"The tool {names.flat_name(name)} is available.")]
        raise unknown(block, "content")

    def _attachment(self, block: Object, source: Object) -> list[Block]:
        is_image, title = block["type"] == "image", string(block, "title")
        notes: list[Block] = [Text(each) for each in (title, string(block, "context")) if each]
        match source.get("type"):
            case "base64":
                url = f"data:{need(source, 'media_type', str)};base64,{need(source, 'data', str)}"
            case "url":
                url = need(source, "url", str)
            case "file":
                return [*notes, Attachment(is_image, file_id=need(source, "file_id", str))]
            case "text":
                return [*notes, Text(need(source, "data", str))]
            case "content":
                return [*notes, *self._blocks(source)]
            case _:
                raise unknown(source, "source")
        if title and title.endswith(".pdf") and url.startswith("data:"):
            return [*notes[1:], Attachment(is_image, url, filename=title)]
        return [*notes, Attachment(is_image, url)]


class MessagesWriter(Writer):
    api = Messages

    def settings(self, settings: Settings, model: Model, may_think: bool) -> Object:
        if "moderation" in settings.openai:
            raise Uncarried("moderation")
        user = settings.user or settings.openai.pop("safety_identifier", None)
        self.drop(*settings.openai, *["verbosity"] * bool(settings.verbosity))
        config: Object = {}
        if output := settings.format:
            if output.schema is None:
                raise Uncarried(self.spelled("format"), "Give it a JSON schema.")
            about = {"description": output.description} if output.description else {}
            config["format"] = {
                "type": "json_schema",
                "schema": about | for_anthropic(output.schema, self.losses),
            }
        thinking = self._thinking(settings, model, may_think)
        if field(thinking, "type") == "adaptive":
            config["effort"] = "low" if settings.effort == "minimal" else settings.effort
        stops = [each for each in settings.stop or () if not isinstance(each, str) or each.strip()]
        if len(stops) < len(settings.stop or ()):
            raise Uncarried("stop", "A stop sequence there must hold more than white space.")
        return present(
            {
                "max_tokens": settings.max_output,
                **self._sampling(settings, is_fixed=bool(thinking) or model.hides_thinking),
                "stop_sequences": stops or None,
                "tool_choice": _tool_choice(settings),
                "thinking": thinking,
                "output_config": config or None,
                "metadata": user and {"user_id": user},
                CONTROL: settings.cache_control,
            }
        )

    def function(self, function: Function) -> Object:
        schema = for_anthropic(function.schema, self.losses) if function.is_strict else function.schema
        fields = {"name": function.name, "description": function.description or None, "input_schema": schema}
        return present(fields | {"strict": function.is_strict or None}) | self._mark(function)

    def instructions(self, texts: Sequence[Text]) -> tuple[str, Json]:
        return "system", self._content(texts)

    def assistant(self, blocks: Sequence[Block]) -> Iterator[Object]:
        content = self._content(sorted(blocks, key=lambda each: isinstance(each, ToolCall)))
        if any(each["type"] not in ("thinking", "redacted_thinking") for each in content):
            yield {"role": "assistant", "content": content}
        elif content:
            self.losses.add("thinking")

    def user(self, turns: Sequence[Turn]) -> Iterator[Object]:
        """One message, with the results first."""
        blocks = [
            block
            for turn in turns
            for block in (
                self.late_instructions(turn) if turn.role == "system" and turn.blocks else turn.blocks
            )
        ]
        content = self._content(sorted(blocks, key=lambda each: not isinstance(each, ToolResult)))
        if blocks:  # an empty message is refused, and without one the model would go on with its last
            yield {"role": "user", "content": content or [{"type": "text", "text": "(empty)"}]}

    def _thinking(self, settings: Settings, model: Model, may_think: bool) -> Object | None:
        if settings.effort in (None, "none"):
            return None
        is_forced = settings.forced_tool or settings.tool_choice == "required"
        if is_forced or settings.effort not in THINKING_BUDGETS or not (may_think or model.hides_thinking):
            self.drop("effort")
            return None
        if model.hides_thinking:  # the newer models take no budget
            return {"type": "adaptive", "display": "summarized"}
        return {"type": "enabled", "budget_tokens": THINKING_BUDGETS[settings.effort]}

    def _sampling(self, settings: Settings, is_fixed: bool) -> Object:
        """Claude takes one of the two, up to 1, and neither while it thinks."""
        given = present({"temperature": settings.temperature, "top_p": settings.top_p})
        changed = [name for name, value in given.items() if value != 1]
        kept = {} if is_fixed else {name: min(given[name], 1) for name in (changed or list(given))[:1]}
        self.drop(*(name for name in changed if kept.get(name) != given[name]))
        return kept

    def _content(self, blocks: Iterable[Block]) -> list[Object]:
        content: list[Object] = []
        for block in blocks:
            if written := self._block(block):
                content.append(written)
            if block.cache and content:
                content[-1] |= self._mark(block)
        return content

    def _block(self, block: Block) -> Object | None:
        match block:
            case Text():
                return {"type": "text", "text": block.text} if block.text.strip() else None
            case ToolCall():
                call = {"id": self._id(block.id), "name": block.name, "input": arguments_object(block.text)}
                return {"type": "tool_use", **call}
            case ToolResult():
                content = self._content(block.content)
                marks = [each.pop(CONTROL) for each in content if CONTROL in each]  # refused inside a result
                result = {"tool_use_id": self._id(block.id), "content": content or None}
                more = {"is_error": block.is_error or None, CONTROL: marks[-1] if marks else None}
                return present({"type": "tool_result", **result, **more})
            case Attachment():
                self.losses.update(["detail"] * (block.detail not in (None, "auto")))
                kind = "image" if block.is_image else "document"
                return present({"type": kind, "source": _source(block), "title": block.filename})
        assert isinstance(block, Thinking)
        if (signed := self.signed(block)) is None:
            self.losses.add("thinking")
        return signed

    def _id(self, given: str) -> str:
        return (
            given if names.is_plain(given) and not self.repeat else names.digest(f"{self.repeat}{given}", 32)
        )

    def _mark(self, block: Block) -> Object:
        if block.cache is None:
            return {}
        if block.cache.field == CONTROL:
            return {CONTROL: block.cache.value}
        self.losses.update(["ttl"] * ("ttl" in block.cache.value))
        return {CONTROL: {"type": "ephemeral"}}


def fitted_thinking(thinking: Json, limit: int) -> Object:
    """The budget has to be below the output limit, which is known only once the call is held."""
    if not (budget := count(field(thinking, "budget_tokens"))) or budget <= limit * 3 // 4:
        return {}
    if limit <= SMALLEST_BUDGET:
        return {"thinking": {"type": "disabled"}}
    return {"thinking": thinking | {"budget_tokens": max(limit * 3 // 4, SMALLEST_BUDGET)}}


def _tool_choice(settings: Settings) -> Object | None:
    if settings.tool_choice == "none":
        return {"type": "none"}
    serial = {"disable_parallel_tool_use": True} if settings.parallel_calls is False else {}
    if settings.forced_tool:
        return {"type": "tool", "name": settings.forced_tool, **serial}
    kind = "any" if settings.tool_choice == "required" else "auto"
    return {"type": kind, **serial} if settings.tool_choice or serial else None


def _source(attachment: Attachment) -> Object:
    if attachment.url is None:
        return {"type": "file", "file_id": attachment.file_id}
    if not attachment.url.startswith("data:"):
        return {"type": "url", "url": attachment.url}
    head, _, data = attachment.url.partition(",")
    media_type = head[5:].partition(";")[0].lower().replace("image/jpg", "image/jpeg")
    if not head.endswith(";base64"):
        raise Uncarried("data:", "Encode it in base64.")
    with contextlib.suppress(ValueError):
        if media_type.startswith("text/"):
            return {"type": "text", "media_type": "text/plain", "data": base64.b64decode(data).decode()}
    return {"type": "base64", "media_type": media_type, "data": data}
