"""What real providers refuse in a request. Each rule of chat completions names one that enforces it."""

import hashlib
import itertools
import json
import re

FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
FUNCTION_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # OpenAI; Gemini for the first character


def fault_at(received, by_the_letter=False):
    body = received.body
    if received.path.endswith("/chat/completions"):
        return fault_in(body) or (next(_chat(body), None) if by_the_letter else None)
    rules = {"messages": _messages, "responses": _responses}.get(received.path.rsplit("/", 1)[-1])
    return next(rules(body), None) if rules and by_the_letter else None


def signature_of(thinking):
    return hashlib.sha256(thinking.encode()).hexdigest()


def fault_in(body):
    return next(itertools.chain(_order(body["messages"]), _calls(body["messages"]), _tools(body)), None)


def _order(messages):
    roles = [each["role"] for each in messages if each["role"] not in ("system", "developer")]
    if roles[-1:] == ["assistant"]:  # Anthropic, Mistral
        yield "The last message may not be the assistant's."
    if roles[:1] != ["user"]:  # Bedrock
        yield "The first message must be the user's."
    for pair in itertools.pairwise(roles):  # Mistral's and Gemma's chat templates
        if pair in (("user", "user"), ("assistant", "assistant"), ("tool", "user")):
            yield f"The role {pair[1]} may not follow {pair[0]}."
    for message in messages:
        content = message.get("content") or ""
        if not (
            message.get("tool_calls") or (content.strip() if isinstance(content, str) else content)
        ):  # Kimi
            yield f"A message of the role {message['role']} is empty."
        if message.keys() & {"annotations", "refusal"}:  # Groq, Mistral
            yield "A message has a field that only replies have."
        if "tool_calls" in message and not message["tool_calls"]:  # OpenAI, DeepSeek
            yield "`tool_calls` is empty."


def _calls(messages):
    seen, unanswered = set(), set()
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:  # OpenAI, like the next
                yield "A tool message answers no call."
            unanswered.discard(message["tool_call_id"])
        elif unanswered:
            yield "A call has no tool message."
        for call in message.get("tool_calls") or ():
            if not call.get("id") or call["id"] in seen:  # Anthropic, DeepSeek
                yield "Each call needs an id of its own."
            seen.add(call.get("id"))
            unanswered.add(call.get("id"))
            if not FUNCTION_NAME.fullmatch(call["function"]["name"]):
                yield "A call's name does not match the pattern."
            if not _is_object(call["function"]["arguments"]):  # vLLM, llama-server
                yield "A call's arguments are not a JSON object."
    if unanswered:
        yield "A call has no tool message."


def _tools(body):
    functions = [each["function"] for each in body.get("tools", ()) if "function" in each]
    if not body.get("tools") and body.keys() & {"tools", "tool_choice", "parallel_tool_calls"}:  # OpenAI
        yield "No tool is offered."
    if len({each["name"] for each in functions}) < len(functions):  # Anthropic
        yield "Two functions have one name."
    for function in functions:
        if not FUNCTION_NAME.fullmatch(function["name"]):
            yield "A function's name does not match the pattern."
        if function.get("description") == "":  # Bedrock
            yield "A function's description is empty."
        if schema := function.get("parameters"):
            if schema.get("type") != "object" or "properties" not in schema:  # OpenAI
                yield "A function's parameters must be an object with properties."
            yield from _schema(schema, schema)


def _schema(part, root):
    if isinstance(part, dict):
        reference = part.get("$ref")
        if isinstance(reference, str) and reference.removeprefix("#/$defs/") not in root.get("$defs", ()):
            yield f"There is no definition for {reference}."  # Kimi
        if part.get("type") == "array" and "items" not in part:  # OpenAI, Gemini
            yield "An array's schema has no `items`."
    for each in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        yield from _schema(each, root)


def _is_object(arguments):
    try:
        return isinstance(json.loads(arguments), dict)
    except (TypeError, ValueError):
        return False


def _only(holder, required, optional=""):
    yield from (f"`{name}` is required." for name in required.split() if name not in holder)
    yield from (f"Unknown field `{name}`." for name in holder if name not in f"{required} {optional}".split())


def _shaped(part, shapes):
    if part.get("type") not in shapes:
        yield f"Unknown type `{part.get('type')}`."
    else:
        yield from _only(part, *f"type {shapes[part['type']]}".split("|"))


def _parts(content):
    return content if isinstance(content, list) else []


def _chat(body):
    settings = """tools tool_choice parallel_tool_calls stream stream_options max_tokens max_completion_tokens
        temperature top_p stop response_format reasoning_effort user"""
    yield from _only(body, "model messages", settings)
    if "stream_options" in body and not body.get("stream"):
        yield "`stream_options` needs `stream`."
    for tool in body.get("tools", ()):
        yield from _shaped(tool, {"function": "function"})
        yield from _only(tool["function"], "name", "description parameters strict")
    for number, message in enumerate(body["messages"]):
        role = message["role"]
        if role not in ("user", "assistant", "tool") and (number, role) != (0, "system"):  # Qwen's template
            yield f"The role {role} may not stand here."
        more = {"assistant": "tool_calls reasoning_content", "tool": "tool_call_id"}.get(role, "")
        yield from _only(message, "role", f"content {more}")
        files = {"image_url": "image_url", "file": "file"} if role == "user" else {}
        for part in _parts(message.get("content")):
            yield from _shaped(part, {"text": "text"} | files)
        for call in message.get("tool_calls", ()):
            yield from _shaped(call, {"function": "id function"})
            if len(call["id"]) > 40:  # Azure
                yield "A call's id is too long."


def _responses(body):
    settings = """tools tool_choice parallel_tool_calls stream max_output_tokens temperature top_p text
        reasoning user store include instructions prompt_cache_key"""
    yield from _only(body, "model input", settings)
    output = body.get("text", {}).get("format", {})
    if output.get("strict") and re.search(r'"allOf"|"format": "uri"', json.dumps(output)):
        yield "A strict schema may have no `allOf`, and `uri` is not a valid format."
    if body.get("max_output_tokens", 16) < 16:
        yield "`max_output_tokens` is below 16."
    for tool in body.get("tools", ()):
        yield from _shaped(tool, {"function": "name parameters strict|description"})
    yield from _tools(
        body | {"tools": [{"function": each} for each in body["tools"]]} if "tools" in body else body
    )
    shapes = {
        "message": "role content|id status",
        "function_call": "call_id name arguments|id status",
        "function_call_output": "call_id output",
        "reasoning": "id summary|encrypted_content status",
    }
    given = {"input_text": "text", "input_image": "detail|image_url file_id"}
    given |= {"input_file": "|file_id file_url file_data filename"}
    items, unanswered = _parts(body["input"]), set()
    for item, following in itertools.zip_longest(items, items[1:], fillvalue={"role": "user"}):
        yield from _shaped(item := {"type": "message"} | item, shapes)
        said = {"output_text": "text|annotations logprobs"} if item.get("role") == "assistant" else given
        for part in _parts(item.get("content") or item.get("output")):
            yield from _shaped(part, said)
        if len(item.get("call_id", "")) > 64:
            yield "A call's id is too long."
        if item["type"] == "function_call":
            unanswered.add(item["call_id"])
        elif item["type"] == "function_call_output":
            yield from ["A result answers no call."] * (item["call_id"] not in unanswered)
            unanswered.discard(item["call_id"])
        elif item["type"] == "reasoning":
            if item.get("encrypted_content") != signature_of("".join(e["text"] for e in item["summary"])):
                yield "The encrypted content could not be verified."
            if following.get("role") == "user":
                yield "A reasoning item lacks the item that followed it."
    yield from ["A call has no result."] * bool(unanswered)


def _messages(body):
    settings = """system tools tool_choice stream temperature top_p stop_sequences thinking output_config
        metadata cache_control"""
    yield from _only(body, "model messages max_tokens", settings)
    yield from _thinking(body)
    yield from _enforced_by_anthropic(body.get("output_config", {}).get("format", {}).get("schema", {}))
    if body.get("temperature", 0) > 1 or body.keys() >= {"temperature", "top_p"}:
        yield "Give `temperature`, up to 1, or `top_p`."
    if "tool_choice" in body and not body.get("tools"):
        yield "No tool is offered."
    for tool in body.get("tools", ()):
        yield from _only(tool, "name input_schema", "description strict cache_control")
        if tool["input_schema"].get("type") != "object" or not re.fullmatch(r"[\w-]{1,128}", tool["name"]):
            yield "A tool needs a plain name, and the schema of an object."
    if json.dumps(body).count('"cache_control"') > 4:
        yield "At most 4 blocks may have `cache_control`."
    yield from _blocks(body.get("system", []), {"text": "text|cache_control"})
    files = {"text": "text|cache_control", "image": "source|cache_control"}
    files |= {"document": "source|title cache_control"}
    shapes = {
        "user": files | {"tool_result": "tool_use_id|content is_error cache_control"},
        "assistant": {"text": "text|cache_control", "tool_use": "id name input|cache_control"}
        | {"thinking": "thinking signature", "redacted_thinking": "data"},
    }
    seen, awaited = set(), []
    for message, role in zip(body["messages"], itertools.cycle(shapes)):
        yield from _only(message, "role content")
        if message["role"] != role or not message["content"]:
            yield "Roles must alternate, and no message may be empty."
        yield from _blocks(message["content"], shapes[role])
        blocks = _parts(message["content"])
        results = [each.get("tool_use_id", "") for each in blocks[: len(awaited)]]
        if sorted(results) != sorted(awaited) or any(
            "tool_use_id" in each for each in blocks[len(awaited) :]
        ):
            yield "Each call needs its result at the start of the next message."
        awaited = [each["id"] for each in blocks if each["type"] == "tool_use"]
        for each in awaited:
            if each in seen or not re.fullmatch(r"[A-Za-z0-9_-]+", each):
                yield "A call needs a plain id of its own."
            seen.add(each)
    yield from ["A call has no result."] * bool(awaited)


def _enforced_by_anthropic(schema):
    known = "type title description properties required additionalProperties items minItems anyOf allOf enum"
    yield from _only(schema, "", f"{known} const default pattern format $ref $defs")
    if "object" in schema.get("type", ()) and schema.get("additionalProperties") is not False:
        yield "`additionalProperties` must be false."
    if schema.get("format", "uri") not in FORMATS or schema.get("minItems", 0) > 1:
        yield "This `format` or `minItems` is not supported."
    inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for each in filter(None, (*inner, *schema.get("anyOf", ()), schema.get("items"))):
        yield from _enforced_by_anthropic(each)


def _blocks(content, shapes):
    for block in _parts(content):
        yield from _shaped(block, shapes)
        if block["type"] == "text" and not block["text"].strip():
            yield "A text is blank."
        if block["type"] == "thinking" and block["signature"] != signature_of(block["thinking"]):
            yield "Invalid `signature` in `thinking` block."
        if block["type"] == "tool_use" and not isinstance(block["input"], dict):
            yield "A call's input must be an object."
        yield from _blocks(
            block.get("content"), {"text": "text", "image": "source", "document": "source|title"}
        )


def _thinking(body):
    if body.get("thinking", {}).get("type") != "enabled":
        return
    if not 1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"]:
        yield "The thinking budget must be at least 1024, and below `max_tokens`."
    if body.get("temperature", 1) != 1 or body.get("tool_choice", {}).get("type") in ("any", "tool"):
        yield "Thinking takes no temperature and no forced tool."
    in_loop = itertools.takewhile(
        lambda each: each["role"] == "assistant" or any("tool_use_id" in b for b in _parts(each["content"])),
        reversed(body["messages"]),
    )
    for first in list(in_loop)[-1:]:
        if not any("thinking" in each["type"] for each in _parts(first["content"])[:1]):
            yield "A final assistant turn must start with a thinking block."
