"""A scripted model for tokens.py. It makes no mistake of its own, but knows only what it is sent.

It answers wrongly if a turn reaches the wrong member, or if the order's number is not in the request.
"""

import json

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from sluiceway.graph.definition.opening import ABOUT_NOTES

APOLOGY = "I am sorry that we let you down."
WRONG = "I cannot help with that."
LOOKUPS = {"status": "find_order", "check": "check_return", "refund": "check_return"}


class ScriptedModel:
    def __init__(self, count, members):
        """`members` gives the member that each instruction belongs to. Any other is a single agent's."""
        self.turn = {}
        self._count = count
        self._members = members
        self.app = Starlette(routes=[Route("/v1/chat/completions", self._complete, methods=["POST"])])

    async def _complete(self, request):
        body = await request.json()
        answer = self._answer(body["messages"], [each["function"]["name"] for each in body.get("tools", ())])
        message = {"role": "assistant", "content": answer}
        if isinstance(answer, list):
            calls = [
                {"id": f"call{len(body['messages']):03}{place:02}", "type": "function", "function": call}
                for place, call in enumerate(answer)
            ]
            message |= {"content": None, "tool_calls": calls}
        usage = {
            "prompt_tokens": self._tokens(body["messages"], body.get("tools")),
            "completion_tokens": self._tokens(message),
        }
        return JSONResponse({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})

    def _tokens(self, *values):
        return sum(self._count(_json(each)) for each in values if each)

    def _answer(self, messages, tools):
        turn, results = self.turn, [each["content"] for each in messages if each["role"] == "tool"]
        order, action, expected = turn.get("order", ""), turn.get("action"), turn["expected"]
        member = self._members.get(messages[0]["content"].removesuffix(f"\n\n{ABOUT_NOTES}"))
        if action == "chat":
            return turn["reply"]
        if "handover" in tools:
            task = turn["input"] if order in turn["input"] else f"{turn['input']} ({order})"
            return " ".join(results) if results else [_call(name, task=task) for name in expected]
        if (member and member not in expected) or order not in _json(messages[1:]):
            return WRONG
        if expected == ["handover"]:
            return f"{'' if member else 'ESCALATE '}The customer needs a person: {turn['input']}"
        if member == "calming" and expected[1:]:
            return APOLOGY
        if action and not results:
            return [_call(LOOKUPS[action], number=order)]
        if action == "refund" and len(results) == 1:
            return [_call("refund", number=order)]
        return f"{APOLOGY} {turn['reply']}" if expected[1:] and not member else turn["reply"]


def _call(name, **arguments):
    return {"name": name, "arguments": _json(arguments)}


def _json(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
