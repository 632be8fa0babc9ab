"""Traffic that wastes money, and traffic that only looks as if it did. A call costs $0.00014."""

import itertools
from decimal import Decimal

from tests.support.upstream import Say

CALL = Decimal("0.00014")
CACHING = {"upstream": "main", "price": {"input": 1, "output": 2, "cached_input": 0.1, "cache_write": 1.25}}
_numbers = itertools.count()


async def tool_loop(site, steps, task="Do it.", **tags):
    """An agent that makes each of `steps`, a tool with its arguments and its result, and then answers."""
    tools = [{"type": "function", "function": {"name": name}} for name in {name for name, *_ in steps}]
    messages = [{"role": "user", "content": task}]
    for name, arguments, result in steps:
        site.upstream.script(Say(f"Try {next(_numbers)}.", tools=[(name, arguments)]))
        reply = await site.chat(body={"messages": messages, "tools": tools}, **tags)
        said = reply.json["choices"][0]["message"]
        messages += [said, {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": result}]
    site.upstream.script(Say("Done."))
    await site.chat(body={"messages": messages, "tools": tools}, **tags)


async def conversation(site, usages, opening="Hello.", **tags):
    """A turn for each of `usages`: the input tokens, and how many were read from and written to the cache."""
    messages = []
    for turn, (tokens, *cache) in enumerate(usages):
        site.upstream.script(Say(f"Answer {turn}.", tokens=(tokens, 0), cache=tuple(cache)))
        messages.append({"role": "user", "content": f"And {turn}?" if turn else opening})
        asked = {
            "model": "caching",
            "max_tokens": 9,
            "system": f"It is {next(_numbers)}.",
            "messages": messages,
        }
        reply = await site.request("POST", "/v1/messages", asked, **tags)
        messages.append({"role": "assistant", "content": reply.json["content"]})
