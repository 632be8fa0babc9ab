"""What is learnt of a request's messages is kept for those that are sent again."""

import json

from multidict import CIMultiDict

from sluiceway.gateway.llm import slices
from sluiceway.gateway.llm.chat import Chat
from sluiceway.store.sealing import TenantKeys

KEYS = TenantKeys("acme", bytes(32))


def read(cache, *texts):
    messages = [{"role": "user", "content": each} for each in texts]
    return Chat(
        json.dumps({"model": "m", "messages": messages}).encode(), CIMultiDict(), KEYS, cache
    ).messages


def test_a_flood_of_lone_questions_pushes_no_history_out(monkeypatch):
    monkeypatch.setattr(slices, "REMEMBERED_BYTES", 20_000)
    cache = slices.SliceCache()
    first = read(cache, "One", "Two", "Three")

    for number in range(100):
        read(cache, f"Question {number}")

    assert all(a.outline is b.outline for a, b in zip(first, read(cache, "One", "Two", "Three"), strict=True))


def test_a_question_is_the_same_message_when_it_comes_back_in_a_history():
    cache = slices.SliceCache()

    assert read(cache, "退款") == read(cache, "退款", "Two", "Three")[:1]
