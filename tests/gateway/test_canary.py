"""Values planted in every field, on success and on each error path, are nowhere afterwards."""

import base64
import contextlib
import itertools
import json

from benchmarks.ports import reserved_port
from tests.policy.commands import command
from tests.support.a2a_agents import Town
from tests.support.collector import Collector
from tests.support.environment import connect_sqlite
from tests.support.site import ADMIN_TOKEN, EVERYTHING
from tests.support.stored_text import places_showing
from tests.support.upstream import DONE, Raw, Say, chunk, json_reply, sse

EMAIL, PHONE, CARD, CN_ID = "canary@example.com", "13812345678", "4111111111111111", "11010519491231002X"
NAME = "Zebediah Quirk"
CANARIES = (EMAIL, PHONE, CARD, CN_ID, NAME)
TEXT = f"My name is {NAME}. 请联系{EMAIL}或{PHONE}，卡号{CARD}，身份证{CN_ID}"
DATA = {"note": TEXT, "card": int(CARD), EMAIL: [PHONE]}
SOURCE = json.dumps(DATA)
URL = f"https://files.test/{PHONE}/a.png?to={EMAIL}"
SCHEMA = {"type": "object", "properties": {"to": {"type": "string", "description": TEXT, "enum": [EMAIL]}}}
ANYWHERE = {"model": "fast", "metadata": DATA, "user": EMAIL, "stop": [EMAIL], "invented": {"deep": [DATA]}}

BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "system", "content": TEXT},
            {
                "role": "user",
                "name": PHONE,
                "content": [
                    {"type": "text", "text": TEXT},
                    {"type": "image_url", "image_url": {"url": URL}},
                    {"type": "file", "file": {"filename": f"{EMAIL}.pdf", "file_data": "AAAA"}},
                ],
            },
            {
                "role": "assistant",
                "refusal": TEXT,
                "reasoning_content": TEXT,
                "function_call": {"name": "f", "arguments": SOURCE},
                "tool_calls": [
                    {"id": "a", "type": "function", "function": {"name": "f", "arguments": SOURCE}},
                    {"id": "b", "type": "custom", "custom": {"name": "g", "input": TEXT}},
                ],
            },
            {"role": "tool", "tool_call_id": "a", "content": SOURCE},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "description": TEXT, "parameters": SCHEMA}}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "s", "description": TEXT, "schema": SCHEMA},
        },
        "prediction": {"type": "content", "content": TEXT},
        "web_search_options": {"user_location": {"type": "approximate", "approximate": {"city": TEXT}}},
    },
    "/v1/responses": {
        "instructions": TEXT,
        "prompt": {"variables": DATA},
        "input": [
            {
                "role": "user",
                "content": [{"type": "input_text", "text": TEXT}, {"type": "input_image", "image_url": URL}],
            },
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": TEXT}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": SOURCE},
            {"type": "function_call_output", "call_id": "a", "output": SOURCE},
            {"type": "custom_tool_call", "call_id": "b", "name": "g", "input": TEXT},
            {"type": "code_interpreter_call", "code": TEXT, "outputs": [{"type": "logs", "logs": TEXT}]},
            {"type": "file_search_call", "queries": [TEXT], "results": [{"text": TEXT, "attributes": DATA}]},
            {"type": "shell_call", "action": {"commands": [TEXT]}},
            {"type": "apply_patch_call", "operation": {"type": "update_file", "path": EMAIL, "diff": TEXT}},
        ],
        "tools": [{"type": "mcp", "server_label": "m", "server_url": URL, "headers": {"x-user": EMAIL}}],
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": TEXT}],
        "stop_sequences": [EMAIL],
        "messages": [
            {
                "role": "user",
                "content": [
                    {
                        "type": "document",
                        "title": TEXT,
                        "source": {"type": "text", "media_type": "text/plain", "data": TEXT},
                    },
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": TEXT, "signature": "s"},
                    {"type": "tool_use", "id": "a", "name": "f", "input": DATA | {"id": EMAIL, "name": NAME}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": TEXT}]}
                ],
            },
        ],
        "tools": [{"name": "f", "description": TEXT, "input_schema": SCHEMA}],
    },
    "/v1/completions": {"prompt": [TEXT], "suffix": TEXT},
    "/v1/embeddings": {"input": [TEXT]},
}
TAGS = {"agent": EMAIL, "route": PHONE, "run": CARD, "user": EMAIL}
FAILURES = [
    json_reply({"error": {"message": TEXT}}, 400),
    Raw([TEXT.encode()], 500, "text/html"),
    Raw([TEXT.encode()], 200, "text/html"),
    Raw([chunk({"content": TEXT}), sse({"error": {"message": TEXT}}), DONE]),
    Raw([chunk({"content": TEXT})], cut=True),
    json_reply({"model": EMAIL, "service_tier": EMAIL, "choices": [{"message": {"content": TEXT}}]}),
]
GRAPH = """
from sluiceway import Graph, Text, node

@node(reads="input", writes="output")
def fail(state):
    raise ValueError(state.input)

graph = Graph(Text, fail)
"""


async def send_everywhere(site, town, key):
    options = TAGS | {"key": key}
    for (path, body), stream in itertools.product(BODIES.items(), (False, True)):
        assert (
            await site.request("POST", path, ANYWHERE | body | {"stream": stream}, **options)
        ).status == 200
    site.upstream.script(Say(TEXT, [("helper", {"task": TEXT})]))
    assert (
        await site.request("POST", "/v1/runs", {"graph": "team", "input": TEXT, "thread": EMAIL}, **options)
    ).json["status"] == "done"
    assert (
        await town.send("help", TEXT, fields={"metadata": DATA, "contextId": EMAIL}, **options)
    ).status == 200


async def fail_everywhere(site):
    for failure, (path, body) in itertools.product(FAILURES, BODIES.items()):
        site.upstream.script(failure)
        await site.request("POST", path, ANYWHERE | body, **TAGS)
    refusals = [
        await site.chat(TEXT, key=EMAIL, **TAGS),
        await site.chat(TEXT, key="nothing-key", body={"model": EMAIL}, **TAGS),
        await site.chat(TEXT, key="nothing-key", body={"tools": [{"name": EMAIL}]}),
        await site.chat(TEXT, key="blocked-key", **TAGS),
        await site.chat(TEXT, key="broke-key", **TAGS),
        await site.chat(TEXT, body={"model": "dead"}),
        await site.chat(TEXT, body={"stream": TEXT}),
        await site.request("POST", "/v1/chat/completions", SOURCE[:-3].encode()),
        await site.request("POST", "/v1/responses", {"model": "fast", "previous_response_id": EMAIL}),
        await site.request("GET", f"/v1/{EMAIL}?card={CARD}"),
        await site.request("GET", f"/v1/runs/{EMAIL}"),
        await site.request("POST", "/v1/runs", {"graph": EMAIL, "input": TEXT}, key="nothing-key"),
        await site.request("PUT", f"/v1/state/{EMAIL}/{PHONE}", DATA, key="nothing-key"),
    ]
    assert all(reply.status >= 400 for reply in refusals)
    assert (await site.request("POST", "/v1/runs", {"graph": "failing", "input": TEXT})).json[
        "status"
    ] == "failed"
    assert (await site.chat(TEXT, body={"model": EMAIL})).status == 200
    assert (await site.request("PUT", f"/v1/state/{EMAIL}/{PHONE}", DATA, **TAGS)).status == 200


async def test_no_canary_is_in_any_file_table_log_span_or_metric(site, upstream):
    async with contextlib.AsyncExitStack() as stack:
        town, collector = Town(site, stack), await stack.enter_async_context(Collector())
        agent = await town.agent("help")
        (site.folder / "failing.py").write_text(GRAPH)
        team = {
            "supervisor": {"model": "fast", "members": {"helper": {"description": "Helps", "model": "fast"}}}
        }
        site.configure(
            upstreams={"dead": {"base_url": f"http://127.0.0.1:{reserved_port()}", "retries": 0}},
            models={"dead": {"upstream": "dead"}},
            graphs={"team": team, "failing": {"python": "failing:graph"}},
        )
        site.policy("globex", pii={"upstream": "reversible"})
        site.policy("blocked", pii={"upstream": "block"})
        site.policy("broke", budget={"day": 0})
        site.policy("nothing", allow={"models": ["fast"], "tools": []}, state={})
        site.policy("acme", allow=EVERYTHING)
        await site.spawn(
            OTEL_EXPORTER_OTLP_ENDPOINT=collector.url,
            OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true",
        )
        upstream.answer = Say(TEXT)

        await send_everywhere(site, town, "globex-key")
        masked = [each.raw.decode() for each in upstream.requests] + [
            str(turn.context.message) for turn in agent.turns
        ]
        await send_everywhere(site, town, "acme-key")
        await fail_everywhere(site)
        metrics = (await site.request("GET", "/metrics", key=ADMIN_TOKEN)).raw.decode()
        await site.stop()

    async def sql(query):
        return (await command(site, "sql", query, "--json")).json

    names = [row["table_name"] for row in await sql("SELECT table_name FROM duckdb_tables()")]
    decoded = json.dumps(
        await sql(" UNION ALL ".join(f"SELECT {name}::VARCHAR AS row FROM {name}" for name in names)),
        ensure_ascii=False,
    )
    with contextlib.closing(connect_sqlite(site.data / "sluiceway.sqlite")) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        stored = repr([database.execute(f"SELECT * FROM {name}").fetchall() for name in tables])
    exports = "".join(
        [
            (await command(site, *words)).out
            for words in (["costs", "--by", "user,agent,route,model", "--csv"], ["audit"])
        ]
    )
    places = {
        "provider, under reversible": "".join(masked),
        "DuckDB": decoded,
        "SQLite": stored,
        "log": site.log_path.read_text(),
        "spans": collector.raw.decode(errors="ignore"),
        "metrics": metrics,
        "exports": exports,
    }

    assert all("[EMAIL" in text for text in places.values()), "each place must have had its chance to leak"
    for canary in CANARIES:
        forms = (canary, base64.b64encode(canary.encode()).decode()[:16])
        leaks = {
            place: text[max(text.index(form) - 150, 0) :][:250]
            for place, text in places.items()
            for form in forms
            if form in text
        }
        assert (leaks, places_showing(site.data, canary)) == ({}, []), canary
