"""Providers that bill the most that each request allows, by rules and prices of their own."""

import asyncio
import base64
import io
import json
import re
import wave
from dataclasses import dataclass
from decimal import Decimal

from tests.support.upstream import DONE, Raw, chunk, json_reply, sse


@dataclass
class Listed:
    prices: tuple
    """Dollars per million, in and out."""
    max_output: int
    context: int
    image: int = 0
    limits: tuple = ("max_completion_tokens", "max_tokens")
    """The names that its server obeys."""
    per_digit: float = 1


MODELS = {
    "gpt-5": Listed(("1.25", "10"), 128_000, 400_000, 1190, ("max_completion_tokens",), 1 / 3),
    "gpt-4o": Listed(("2.5", "10"), 16_384, 128_000, 1445, per_digit=1 / 3),
    "gpt-4o-mini": Listed(("0.15", "0.6"), 16_384, 128_000, 48_169, per_digit=1 / 3),
    "claude-haiku-4-5": Listed(("1", "5"), 64_000, 200_000, 1600),
    "qwen-plus": Listed(("0.4", "1.2"), 32_768, 1_000_000, 16_384),
    "llama3": Listed(("0.2", "0.2"), 80_000, 128_000, 6404, ("max_tokens",)),
    "small-server": Listed(("1", "1"), 4096, 8192, 576),
}
DEPLOYMENTS = {"gpt-4o-mini": "gpt-4o"}
"""A deployment that is named like a cheaper model than the one that it serves."""
SEARCH_RESULT, FETCHED_PAGE, PAGE_TEXT = 60_000, 150_000, "Total 1234.56 due. " * 40


def settings(upstream):
    """The config's `upstreams` and `models`, with no setting that a budget would need."""
    providers = ("openai", "anthropic", "dashscope", "ollama")
    upstreams = {name: {"base_url": upstream.url, "provider": name, "retries": 0} for name in providers}
    upstreams["azure"] = {"base_url": upstream.origin, "api_version": "2024-10-21", "retries": 0}
    models = {name: {"upstream": "openai"} for name in ("gpt-5", "gpt-4o", "gpt-4o-mini")}
    models |= {
        "claude-haiku-4-5": {"upstream": "anthropic"},
        "deployed": {"upstream": "azure", "model": "gpt-4o-mini"},
    }
    for name, at in (("qwen-plus", "dashscope"), ("llama3", "ollama"), ("small-server", "main")):
        models[name] = {
            "upstream": at,
            "price": dict(zip(("input", "output"), MODELS[name].prices, strict=True)),
        }
    return {"upstreams": upstreams, "models": models}


def pdf(pages, text=PAGE_TEXT):
    """Base64 of a compressed PDF that has the text on each page."""
    from pypdf import PdfWriter
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def named(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer, file = PdfWriter(), io.BytesIO()
    font = named(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for _ in range(pages):
        page, drawing = writer.add_blank_page(612, 792), DecodedStreamObject()
        drawing.set_data(f"BT /F1 4 Tf 10 700 Td ({text}) Tj ET".encode())
        page[NameObject("/Resources")] = named(Font=named(F1=font))
        page.replace_contents(drawing.flate_encode())
    writer.write(file)
    return base64.b64encode(file.getvalue()).decode()


def wav(seconds):
    file = io.BytesIO()
    with wave.open(file, "wb") as recording:
        recording.setparams((1, 2, 8000, 0, "NONE", ""))
        recording.writeframes(bytes(16_000 * seconds))
    return base64.b64encode(file.getvalue()).decode()


class Biller:
    """Set as `upstream.answer`. It bills a request as it arrives, whether or not its caller stays."""

    def __init__(self, delay=0.0):
        self.bill = Decimal(0)
        self._delay = delay

    async def __call__(self, received):
        body = received.body
        name = DEPLOYMENTS[body["model"]] if "/deployments/" in received.path else body["model"]
        model = MODELS[name]
        read, limit = self._input(body, model), self._limit(body, name, model)
        if name == "gpt-5" and "max_tokens" in body:
            return _refusal("Unsupported parameter: 'max_tokens' is not supported with this model.")
        if name == "small-server" and read + limit > model.context:
            return _refusal(
                f"This model's maximum context length is 8192 tokens. You requested {read + limit}."
            )
        if limit > model.max_output and name != "qwen-plus":
            return _refusal(f"max_tokens is too large: {limit}. At most {model.max_output} are supported.")
        results, searches = self._tool_results(body)
        is_messages, written = received.path.endswith("/messages"), limit * body.get("n", 1)
        context = read = min(read, model.context)
        for result in results:
            context = min(context + result + (limit if is_messages else 0), model.context)
            read, written = read + context, written + (limit if is_messages else 0)
        self.bill += (read * Decimal(model.prices[0]) + written * Decimal(model.prices[1])) / 10**6
        self.bill += searches * Decimal("0.01")
        await asyncio.sleep(self._delay)
        return self._reply(received, name, read, written, searches)

    def _limit(self, body, name, model):
        if name == "qwen-plus" and "max_completion_tokens" not in body:  # `max_tokens` leaves thinking out
            return body.get("max_tokens", model.max_output) + body.get("thinking_budget", 80_000)
        given = next((body[each] for each in ("max_output_tokens", *model.limits) if each in body), -1)
        is_unlimited = given < 0 or (given == 0 and name == "llama3")
        return model.max_output if is_unlimited else given

    def _input(self, value, model):
        if isinstance(value, str):
            digits, wide = len(re.findall(r"\d", value)), len(re.findall(r"[^\0-\x7f]", value))
            rest = len(value) - digits - wide
            return int(digits * model.per_digit + wide * (1.5 if model.per_digit == 1 else 0.6) + rest / 5)
        if isinstance(value, list):
            return sum(self._input(each, model) for each in value)
        if not isinstance(value, dict):
            return 0
        if value.get("type") in ("image_url", "input_image", "image"):
            return model.image
        if value.get("type") in ("file", "input_file", "document"):
            if not (data := re.search(r"JVBER[\w+/=]+", json.dumps(value))):
                return model.context
            pages = len(re.findall(rb"/Type /Page\b", base64.b64decode(data[0])))
            return pages * (model.image + self._input(PAGE_TEXT, model))
        return 3 + sum(self._input(value.get(key), model) for key in ("messages", "input", "content", "text"))

    def _tool_results(self, body):
        results, searches = [], 0
        for tool in body.get("tools", ()):
            uses = min(tool.get("max_uses") or body.get("max_tool_calls") or 9, 9)
            if tool["type"].startswith("web_search"):
                results, searches = [*results, *[SEARCH_RESULT] * uses], searches + uses
            else:  # a PDF, to which `max_content_tokens` does not apply
                results += [FETCHED_PAGE] * uses
        return results, searches

    def _reply(self, received, name, read, written, searches):
        streams, head = received.body.get("stream"), {"id": f"id_{id(received)}", "model": name}
        usage = {"input_tokens": read, "output_tokens": written}
        if received.path.endswith("/messages"):
            usage["server_tool_use"] = {"web_search_requests": searches}
            whole = head | {"type": "message", "content": [{"type": "text", "text": "ok"}], "usage": usage}
            events = [{"type": "message_start", "message": whole}, {"type": "message_delta", "usage": usage}]
            events.append({"type": "message_stop"})
            return Raw([sse(each, each["type"]) for each in events]) if streams else json_reply(whole)
        if received.path.endswith("/responses"):
            output = [{"type": "web_search_call", "action": {"type": "search"}}] * searches
            whole = head | {"status": "completed", "output": output, "usage": usage}
            return (
                Raw([sse({"type": "response.completed", "response": whole})])
                if streams
                else json_reply(whole)
            )
        usage = {"prompt_tokens": read, "completion_tokens": written}
        if streams:
            return Raw([chunk({"content": "ok"}, "stop", **head, usage=usage), DONE])
        choice = {"message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}
        return json_reply(head | {"choices": [choice], "usage": usage})


def _refusal(message):
    return json_reply({"error": {"message": message}}, 400)
