"""Real providers' exchanges in the other two APIs. Whatever does not arrive has been reported."""

import json
import random
import re

from sluiceway.conversation.messages import parts_of
from sluiceway.gateway.llm.chat_decoder import ChatDecoder
from sluiceway.gateway.llm.messages import MessagesDecoder
from sluiceway.gateway.llm.responses import ResponsesDecoder
from tests.gateway.test_recorded_exchanges import cut
from tests.support.apis import APIS, PATHS, ask, assert_well_formed
from tests.support.environment import shared_path
from tests.support.site import Reply
from tests.support.upstream import Raw

DECODERS = {
    "chat": ChatDecoder,
    "responses": ResponsesDecoder,
    "messages": lambda: MessagesDecoder({}, issues_id=False, issues_signed=False),
}
REFUSED = {"anthropic_03": "tool_search", "openai_09": "code_interpreter", "openrouter_01": "models|provider"}
REWORDED = {"model", "role", "type", "tool_choice", "stream", "stream_options", "n", "include", "store"}
"""Fields whose values are an API's own words."""


def recordings():
    files = sorted(shared_path("data", "wire").glob("*.json"))
    assert len(files) >= 40
    for file in files:
        recorded = json.loads(file.read_text())
        api = next(api for api, path in PATHS.items() if recorded["path"].endswith(path[3:]))
        yield from ((file.stem, recorded, api, other) for other in APIS if other != api)


def dropped(reply):
    late = re.findall(r"^: x-sluiceway-dropped: (.*)$", reply.raw.decode(), re.MULTILINE)
    return {
        name for each in (reply.headers.get("x-sluiceway-dropped", ""), *late) for name in each.split(", ")
    }


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, (*path, key))
    elif value:
        yield path, value


async def test_each_request_arrives_whole_or_says_what_it_lost(apis, upstream, subtests):
    await apis.start()
    upstream.strict = False  # some have two user messages in a row, or fields of their provider's own
    for name, recorded, api, other in recordings():
        with subtests.test(f"{name} to {other}"):
            reply = await apis.request("POST", PATHS[api], recorded["request"] | {"model": other})

            if word := REFUSED.get("_".join(name.split("_")[:2])):
                assert reply.status == 400
                assert re.search(word, reply.json["error"]["message"])
                continue
            assert reply.status == 200, reply.raw
            sent = upstream.requests[-1].body
            arrived = "\n".join(str(value) for _, value in leaves(sent))
            thinks = sent.keys() & {"thinking", "reasoning", "reasoning_effort"}
            for path, value in leaves(recorded["request"]):
                names = {*path, ".".join(map(str, path))}
                if path[-1] == "arguments":
                    assert all(str(each) in arrived for _, each in leaves(json.loads(value)))
                elif names & {"effort", "reasoning_effort", "summary", "display"}:
                    assert thinks or names & dropped(reply), path
                elif not names & {*REWORDED, "prompt_cache_key", "prompt_cache_breakpoint"}:
                    assert str(value) in arrived or names & dropped(reply) or is_formats_name(path), path


def is_formats_name(path):
    """It is a label, which no model reads."""
    return path[-2:] == ("json_schema", "name")


def read(api, reply):
    decoder = DECODERS[api]()
    for event in (each for each in reply.events if each != "[DONE]"):
        decoder.read_event(event)
    if not reply.events:
        decoder.read_body(reply.json)
    parts = [part for message in decoder.messages() for part in parts_of(message)]
    texts = {
        kind: "".join(each.value for each in parts if each.kind == kind) for kind in ("text", "thinking")
    }
    calls = [(each.name, each.arguments()) for each in parts if each.kind == "tool_call"]
    others = {each.value["type"] for each in parts if each.kind == "other"}
    return decoder, ({kind: "".join(text.split()) for kind, text in texts.items()}, calls), others


async def test_each_reply_arrives_whole_or_says_what_it_lost(apis, upstream, subtests):
    await apis.start()
    rng = random.Random(7)
    for name, recorded, api, caller in recordings():
        with subtests.test(f"{name} for {caller}"):
            body, stream = recorded["body"].encode(), bool(recorded["request"].get("stream"))
            upstream.script(Raw(cut(body, rng), recorded["status"], recorded["content_type"]))
            options = {"stream_options": {"include_usage": True}} if caller == "chat" and stream else {}

            reply = await ask(apis, caller, api, stream=stream, **options)

            assert reply.status == recorded["status"]
            if reply.status >= 400:
                error = json.loads(body)["error"]
                words = error.get("metadata", {}).get("raw") or error["message"]
                assert reply.json["error"]["message"].endswith(words)
                continue
            (theirs, said, others), (ours, arrived, _) = read(api, Reply(200, {}, body)), read(caller, reply)
            assert (arrived, ours.finish_reason) == (said, theirs.finish_reason or "stop")
            assert others <= dropped(reply)
            if stream and not theirs.error:
                assert_well_formed(caller, reply.events)
            row = (await apis.calls())[-1]
            for kind, count in (recorded["usage"] or {}).items():
                assert row[f"{kind}_tokens"] == getattr(ours.usage, kind) == count
