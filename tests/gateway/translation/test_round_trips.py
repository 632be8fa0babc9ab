"""Seeded conversations and replies through each pair of codecs, with no server between them."""

import base64
import copy
import json
import random

import msgspec
import pytest
from multidict import CIMultiDict

from sluiceway.conversation.messages import parts_of
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.settings import ModelSettings
from sluiceway.gateway.llm.slices import SliceCache
from sluiceway.gateway.llm.translation import names
from sluiceway.gateway.llm.translation.chat import ChatReader
from sluiceway.gateway.llm.translation.replies import TranslatedReply
from sluiceway.gateway.llm.translation.requests import TRANSLATED, Translator
from sluiceway.gateway.upstreams.settings import UpstreamSettings
from sluiceway.metering.models import family_of
from sluiceway.metering.usage import Usage
from sluiceway.store.errors import Refusal
from sluiceway.store.sealing import TenantKeys
from tests.support.apis import CITY, CROSSING, PATHS, assert_well_formed, request, tool
from tests.support.site import Reply
from tests.support.strict import fault_at
from tests.support.upstream import _WORDINGS, Received, Say

KEYS = TenantKeys("acme", bytes(32))
WORDS = ["Hello", "订单A1002", 'a "quote"', "back\\slash", "line\nbreak", "🙂", "{}", "data: x", "\u2028"]
TOOLS = ["weather", "time", "mcp__crm__find-invoice"]


def parsed(api, body):
    return TRANSLATED[api].writer.api(json.dumps(body).encode(), CIMultiDict(), KEYS, SliceCache())


def translate(body, source, api, translator=None):
    upstream = UpstreamSettings(base_url="http://127.0.0.1/v1", api=(api,))
    to = Destination("m", "main", upstream, ModelSettings(upstream="main"))
    translation = (translator or Translator()).translate(parsed(source, body), to, family_of("m"))
    sent = translation.sent.encode(to, "acme", translation.limits(None), ())
    return json.loads(sent.body), translation


def words(rng):
    return "Say " + " ".join(rng.choices(WORDS, k=rng.randint(1, 4))) + "."


def conversation(rng, api):
    """Written for each API by the test itself, from the same draws, in the form that the gateway writes."""
    history, system = [], words(rng)
    for number in range(rng.randint(1, 4)):
        data = base64.b64encode(rng.randbytes(9)).decode()
        files = rng.sample(["image", "linked", "pdf"], rng.randint(0, 2))
        history += _user(api, words(rng), [_file(api, kind, data) for kind in files])
        for step in range(rng.randint(0, 2)):
            calls = [
                (f"call_{number}{step}{each}", rng.choice(TOOLS), {"city": words(rng)}, words(rng))
                for each in range(rng.randint(1, 3))
            ]
            history += _step(api, words(rng) if rng.random() < 0.5 else None, calls)
        history += _step(api, words(rng), [])
    history += _user(api, words(rng), [])
    body = {"model": "m", "tools": [tool(api, name) for name in TOOLS], "temperature": rng.random()}
    limit, choice = rng.randint(16, 9000), rng.choice(["auto", "none", "required", "time"])
    schema = {"schema": CITY | {"additionalProperties": False}}
    named = {"name": "output", "strict": True, **schema}
    if api == "chat":
        body["tool_choice"] = (
            {"type": "function", "function": {"name": choice}} if choice in TOOLS else choice
        )
        body["response_format"] = {"type": "json_schema", "json_schema": named}
        return body | {"max_tokens": limit, "messages": [{"role": "system", "content": system}, *history]}
    if api == "responses":
        body["tool_choice"] = {"type": "function", "name": choice} if choice in TOOLS else choice
        body |= {"text": {"format": {"type": "json_schema", **named}}, "store": False}
        body["include"] = ["reasoning.encrypted_content"]
        return body | {"max_output_tokens": limit, "instructions": system, "input": history}
    kind = {"type": choice.replace("required", "any")}
    body["tool_choice"] = {"type": "tool", "name": choice} if choice in TOOLS else kind
    body["output_config"] = {"format": {"type": "json_schema", **schema}}
    return body | {"max_tokens": limit, "system": [_text(system)], "messages": history}


def _text(text, kind="text"):
    return {"type": kind, "text": text}


def _user(api, text, files):
    if api == "responses":
        return [{"type": "message", "role": "user", "content": [_text(text, "input_text"), *files]}]
    return [{"role": "user", "content": [_text(text), *files] if files or api == "messages" else text}]


def _file(api, kind, data):
    media_type = "application/pdf" if kind == "pdf" else "image/png"
    url = "https://example.com/a.png" if kind == "linked" else f"data:{media_type};base64,{data}"
    if api == "messages":
        source = {"type": "base64", "media_type": media_type, "data": data}
        block = {"type": "document", "title": "a.pdf"} if kind == "pdf" else {"type": "image"}
        return block | {"source": {"type": "url", "url": url} if kind == "linked" else source}
    if kind == "pdf":
        file = {"file_data": url, "filename": "a.pdf"}
        return {"type": "file", "file": file} if api == "chat" else {"type": "input_file", **file}
    if api == "chat":
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def _step(api, text, calls):
    functions = [
        {"name": name, "arguments": msgspec.json.encode(given).decode()} for _, name, given, _ in calls
    ]
    paired = list(zip(calls, functions, strict=True))
    if api == "chat":
        made = [{"id": call[0], "type": "function", "function": function} for call, function in paired]
        results = [{"role": "tool", "tool_call_id": call[0], "content": call[3]} for call in calls]
        return [{"role": "assistant", "content": text} | ({"tool_calls": made} if made else {}), *results]
    if api == "responses":
        return [
            *[{"type": "message", "role": "assistant", "content": text}] * bool(text),
            *({"type": "function_call", "call_id": call[0], **function} for call, function in paired),
            *({"type": "function_call_output", "call_id": call[0], "output": call[3]} for call in calls),
        ]
    made = [{"type": "tool_use", "id": id_, "name": name, "input": given} for id_, name, given, _ in calls]
    results = [{"type": "tool_result", "tool_use_id": call[0], "content": [_text(call[3])]} for call in calls]
    said = {"role": "assistant", "content": [_text(text)] * bool(text) + made}
    return [said, *[{"role": "user", "content": results}] * bool(calls)]


def without_default_detail(body):
    return json.loads(json.dumps(body).replace(', "detail": "auto"', ""))


@pytest.mark.parametrize(("source", "api"), CROSSING)
def test_a_conversation_is_the_same_in_the_other_api_and_back(source, api):
    for seed in range(40):
        given, expected = (conversation(random.Random(seed), each) for each in (source, api))

        there, translation = translate(given, source, api)
        back, _ = translate(there, api, source)

        assert without_default_detail(there) == without_default_detail(expected), seed
        assert without_default_detail(back) == without_default_detail(given), seed
        assert translation.losses == set()
        assert fault_at(Received("POST", PATHS[api], {}, {}, json.dumps(there).encode()), True) is None


@pytest.mark.parametrize(("source", "api"), CROSSING)
def test_any_wrong_value_is_carried_or_refused_and_never_crashes(source, api):
    rng, refused = random.Random(1), 0
    for _ in range(250):
        body = copy.deepcopy(conversation(rng, source))
        holder, key = rng.choice(list(_places(body)))
        holder[key] = copy.deepcopy(
            rng.choice([None, 7, "", "x", True, [], {}, [7], [{}], {"type": []}, [[]]])
        )
        try:
            translate(body, source, api)
        except Refusal as refusal:
            refused += refusal.status == 400
    assert 50 < refused < 250


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def test_a_resent_history_is_not_read_again(monkeypatch):
    body, translator, read = conversation(random.Random(3), "chat"), Translator(), []
    translate(body, "chat", "messages", translator)
    turn = ChatReader.turn
    monkeypatch.setattr(ChatReader, "turn", lambda self, message: read.append(message) or turn(self, message))
    new = [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "More."}]
    body["messages"] += new

    again, _ = translate(body, "chat", "messages", translator)

    assert read == new
    assert again == translate(body, "chat", "messages")[0]


def test_any_id_comes_back_as_it_was_issued():
    rng = random.Random(2)
    for _ in range(300):
        issued = rng.choice(["", "sw--", "functions."]) + "".join(
            rng.choices("aZ0_-.:|/ 号", k=rng.randint(1, 60))
        )
        given = names.callers_id(issued, {issued} if rng.random() < 0.3 else set())
        assert names.is_plain(given)
        assert names.issued_id(given) == issued


class Arriving:
    status = 200

    def __init__(self, data, is_streaming, rng):
        self.is_streaming, self._data, self._rng = is_streaming, data, rng

    async def whole(self):
        return self._data

    async def read(self):
        size = self._rng.randint(1, 400)
        chunk, self._data = self._data[:size], self._data[size:]
        return chunk

    async def read_within(self, seconds):
        return await self.read()


@pytest.mark.parametrize(("caller", "api"), CROSSING)
async def test_a_reply_is_the_same_whole_or_cut_anywhere(caller, api):
    for seed in range(40):
        rng = random.Random(seed)
        stream, calls = seed % 4 > 0, [(rng.choice(TOOLS), {"city": words(rng)}) for _ in range(seed % 3)]
        text, thinking = words(rng) * (not calls or rng.random() < 0.5), words(rng) * rng.randint(0, 1)
        say = Say(text, calls, (90, 9), rng.randint(1, 9), thinking=thinking, cache=(rng.randint(0, 50), 7))
        options = {"stream_options": {"include_usage": True}} if caller == "chat" and stream else {}
        sent, translation = translate(
            request(caller, "m", tools=TOOLS, stream=stream, **options), caller, api
        )
        received = Received("POST", PATHS[api], {}, {}, json.dumps(sent).encode())
        data = b"".join(_WORDINGS[PATHS[api].rsplit("/", 1)[1]](say, received).chunks)
        losses, decoder = set(), translation.asked.decoder(False)
        reply = TranslatedReply(
            Arriving(data, stream, rng), translation, translation.sent.decoder(False), Usage, losses.update
        )

        if stream:
            chunks = []
            while chunk := await reply.read():
                chunks.append(chunk)
            assert_well_formed(caller, events := Reply(200, {}, b"".join(chunks)).events)
            for event in (each for each in events if each != "[DONE]"):
                decoder.read_event(event)
        else:
            decoder.read_body(json.loads(await reply.whole()))

        parts = [part for message in decoder.messages() for part in parts_of(message)]
        said = [(e.name, e.arguments()) if e.name else (e.kind, e.value) for e in parts if e.value]
        assert said == [("thinking", thinking)] * bool(thinking) + [("text", text)] * bool(text) + calls
        assert (decoder.usage, losses) == (
            Usage(input=90, cached=say.cache[0], cache_write=7, output=9),
            set(),
        )
