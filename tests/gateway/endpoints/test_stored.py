"""Files and conversations, which tenants keep in one account at the provider."""

import asyncio
import os

import aiohttp
import anthropic
import openai
import pytest

from sluiceway.gateway.llm.endpoints.uploads import Spool
from tests.support.upstream import Raw, json_reply

FORM = {"content-type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nabc\r\n'


async def upload(client, name="notes.txt", content=b"text", **options):
    return await client.files.create(file=(name, content), purpose="user_data", **options)


async def test_a_file_goes_up_and_comes_back_for_its_tenant_alone(site, account):
    await site.start()
    ours, theirs, content = site.openai(), site.openai("globex-key"), b"data: " + os.urandom(700_000)
    made = await upload(ours, "合同.pdf", content)
    assert (made.filename, (await ours.files.content(made.id)).content) == ("合同.pdf", content)
    part = {"role": "user", "content": [{"type": "input_file", "file_id": made.id}]}
    await ours.responses.create(model="fast", input=[part])
    for call in (theirs.files.retrieve, theirs.files.content, theirs.files.delete):
        with pytest.raises(openai.NotFoundError, match="No such file"):
            await call(made.id)
    assert (await ours.files.delete(made.id)).deleted
    assert [each["endpoint"] for each in await site.calls("endpoint")] == [
        "files.create",
        "files.content",
        "responses",
        "files.delete",
    ]
    await site.assert_books_balance()


async def test_a_list_holds_the_callers_own_across_pages_of_other_peoples(site, account):
    await site.start()
    ours, theirs, mine = site.openai(), site.openai("globex-key"), []
    ann = site.openai(default_headers={"x-sluiceway-user": "ann"})
    bob = site.openai(default_headers={"x-sluiceway-user": "bob"})
    for _ in range(3):
        mine.insert(0, (await upload(ann)).id)
        for _ in range(3):
            await upload(theirs)
    assert [each.id async for each in ours.files.list(limit=2)] == mine
    assert [each.id async for each in ann.files.list()] == mine
    assert (await bob.files.list()).data == []


async def test_anthropics_list_of_files_is_paged_by_token_and_filtered_by_id(site, account):
    await site.start()
    ours, theirs, mine = site.anthropic(), site.anthropic("globex-key"), []
    for _ in range(5):
        mine.insert(0, (await ours.files.upload(file=("a.txt", b"text"))).id)
        other = await theirs.files.upload(file=("a.txt", b"text"))

    assert [each.id async for each in ours.files.list()] == mine
    assert [each.id async for each in ours.files.list(ids=[mine[3], other.id])] == [mine[3]]
    older = await site.request(
        "GET",
        f"/v1/files?after_id={mine[0]}",
        headers={"anthropic-version": "2023-06-01", "anthropic-beta": "files-api-2025-04-14"},
    )
    assert [each["id"] for each in older.json["data"]] == mine[1:]
    with pytest.raises(anthropic.NotFoundError):
        await ours.files.list(page=f"page_{other.id}")
    assert [(await ours.files.delete(each.id)).id async for each in ours.files.list(limit=2)] == mine


async def test_a_file_goes_to_an_upstream_of_its_api_or_of_the_model_that_is_named(site, upstream, account):
    at = {name: {"base_url": f"{upstream.origin}/{name}/v1", "api_key": "sk-1234"} for name in ("a", "o")}
    site.configure(
        upstreams={"claude": at["a"] | {"provider": "anthropic"}, "gpt": at["o"] | {"provider": "openai"}},
        models={"claude": {"upstream": "claude"}, "gpt": {"upstream": "gpt"}},
    )
    site.policy("globex", allow={"models": []})
    await site.start()
    client, other = site.openai(), site.anthropic()
    await upload(client)
    named = await upload(client, extra_headers={"x-sluiceway-model": "fast"})
    await client.files.retrieve(named.id)
    made = await other.beta.files.upload(file=("a.txt", b"text"))
    assert await (await other.beta.files.download(made.id)).read() == b"text"
    assert [each.path.split("/")[1] for each in upstream.requests] == ["o", "v1", "v1", "a", "a"]
    assert [each.id async for each in other.beta.files.list()] == [named.id, made.id][::-1]
    with pytest.raises(anthropic.NotFoundError):
        await site.anthropic("globex-key").beta.files.upload(file=("a.txt", b"text"))


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (PART, 400, "closing boundary"),
        (b"--b\r\nno header\r\n", 400, "not a valid multipart"),
        (PART * 33 + b"--b--", 413, "32 files"),
        (PART + b"x" * 9000, 413, "max_upload"),
        (PART.replace(b'"file"', b'"purpose"') + b"--b--", 400, "cannot be a file"),
        (PART.replace(b'; filename="a"', b"") + b"--b--", 400, "with a `file`"),
    ],
    ids=range(6),
)
async def test_a_bad_upload_is_refused_before_anything_is_sent(site, upstream, body, status, words):
    site.configure(max_upload=8000)
    await site.start()
    reply = await site.request("POST", "/v1/files", body, headers=FORM)
    assert (reply.status, upstream.requests) == (status, []) and words in reply.json["error"]["message"]


async def test_an_upload_of_unstated_length_is_held_to_the_limit_too(site, upstream):
    async def pieces():
        for each in (PART, *[b"x" * 1000] * 20):
            yield each
            await asyncio.sleep(0)

    site.configure(max_upload=8000)
    await site.start()
    async with site.http.post(f"{site.url}/v1/files", data=pieces(), headers=site.headers() | FORM) as reply:
        assert (reply.status, upstream.requests) == (413, [])


async def test_an_upload_is_not_on_disk_in_clear():
    spool = Spool()
    spool.write(b"marzipan " * 100_000)
    spool._file.seek(0)
    assert b"marzipan" not in spool._file.read()
    assert b"".join([each async for each in spool.chunks()]) == b"marzipan " * 100_000
    spool.close()


async def test_a_download_that_breaks_off_is_not_taken_for_whole(site, upstream, account):
    made = await upload((await site.start()).openai())
    upstream.script(Raw([b"half", asyncio.sleep(0.05)], content_type="text/plain", cut=True))
    with pytest.raises(aiohttp.ClientPayloadError):
        await site.request("GET", f"/v1/files/{made.id}/content")


@pytest.mark.parametrize("mode", ["mask", "reversible", "block"])
async def test_a_file_is_refused_where_it_would_have_to_be_masked(site, upstream, mode):
    site.policy("acme", pii={"upstream": mode})
    with pytest.raises(openai.PermissionDeniedError, match="cannot be checked for personal data"):
        await upload((await site.start()).openai())
    assert not upstream.requests


async def test_a_conversation_is_masked_at_the_provider_and_restored_for_its_owner(site, upstream, account):
    site.policy("acme", pii={"upstream": "reversible"})
    client = (await site.start()).openai()
    said = [{"role": "user", "content": f"I am {name}@example.com"} for name in ("ann", "bob")]
    talk = await client.conversations.create(items=said[:1], metadata={"to": "ann@example.com"})
    added = await client.conversations.items.create(talk.id, items=[said[1] | {"id": "msg_foreign"}])
    await client.responses.create(model="fast", conversation=talk.id, input=[{"id": added.data[0].id}])
    assert b"@example" not in b"".join(each.raw for each in upstream.requests)
    assert added.data[0].id != "msg_foreign"
    assert len({each["content"] for each in account.contents[talk.id]}) == 2
    listed = [each.content async for each in client.conversations.items.list(talk.id)]
    assert listed == [each["content"] for each in said]
    with pytest.raises(openai.NotFoundError):
        await site.openai("globex-key").conversations.items.list(talk.id)


async def test_an_agents_sdk_session_lives_in_a_conversation(site, account):
    from agents import OpenAIConversationsSession

    session = OpenAIConversationsSession(openai_client=(await site.start()).openai())
    said = [{"type": "input_text", "text": "Hello?"}]
    await session.add_items([{"type": "message", "role": "user", "content": said}])
    assert [each["content"] for each in await session.get_items()] == [said]


async def test_a_responses_input_items_are_listed(site, upstream):
    client = (await site.start()).openai()
    made = await client.responses.create(model="fast", input="Hi")
    upstream.script(json_reply({"object": "list", "data": [{"id": "msg_in", "type": "message"}]}))
    assert (await client.responses.input_items.list(made.id, limit=5)).data[0].id == "msg_in"
    assert (upstream.requests[1].path, upstream.requests[1].query) == (
        f"/v1/responses/{made.id}/input_items",
        {"limit": "5"},
    )
    await client.responses.create(model="fast", input=[{"id": "msg_in"}])
