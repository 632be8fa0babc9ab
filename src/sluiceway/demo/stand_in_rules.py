"""How the stand-in model answers: words and templates, applied to the request and nothing else."""

import contextlib
import re
from typing import NamedTuple

import msgspec

from sluiceway.conversation.values import Object, field, objects, string

ADDRESS = r"\[EMAIL_\w+\]|[a-z0-9.]+@[a-z.]+[a-z]"
GREETING = "I can help with orders, refunds and invoices.", "我可以帮您查询订单、退款或开发票。"
SORRY = "I am sorry that we let you down.", "非常抱歉给您添了麻烦。"
COLLEAGUE = "A colleague will take over from here.", "已为您转接人工客服。"
NOT_DONE = "I could not do that.", "这件事没能办成。"
WHICH_ORDER = "Which order is it? Its number looks like A1001.", "请问是哪个订单？订单号的格式如 A1001。"
WHICH_ADDRESS = "Which address should it go to?", "请问发到哪个邮箱？"
FACTS = {
    "due_in_days": ("Order {number} should arrive in {0} days.", "订单 {number} 预计 {0} 天后送达。"),
    "days_ago": ("Order {number} was delivered {0} days ago.", "订单 {number} 已于 {0} 天前送达。"),
    "note": ("Its note says: {0}", "备注：{0}"),
    "returnable": ("Order {number} can be sent back to us.", "订单 {number} 可以寄回。"),
    "receipt": ("Order {number} is refunded: receipt {0}.", "订单 {number} 已退款，凭证号 {0}。"),
    "sent_to": ("The invoice went to {0}.", "发票已发到 {0}。"),
}


class Call(NamedTuple):
    name: str
    arguments: Object


class Reading(NamedTuple):
    instruction: str
    said: str
    """The user's last message."""
    number: str
    """The last order that the user has named."""
    tools: dict[str, Object]
    results: list[str]
    """What tools have returned since that message."""

    def word(self, wordings: tuple[str, str], fact: object = None) -> str:
        is_chinese = re.search("[\u4e00-\u9fff]", self.said) is not None
        return wordings[is_chinese].format(fact, number=self.number)


def read(request: Object) -> Reading:
    texts: dict[object, list[str]] = {"system": [], "user": [], "tool": []}
    for message in objects(request.get("messages")):
        role = string(message, "role")
        texts.setdefault(role, []).append(string(message, "content") or "")
        if role == "user":
            texts["tool"] = []
    functions = objects([each.get("function") for each in objects(request.get("tools"))])
    return Reading(
        instruction=" ".join(texts["system"]),
        said=["", *texts["user"]][-1],
        number=["", *re.findall(r"A\d{4}", " ".join(texts["user"]))][-1],
        tools={string(each, "name") or "": each for each in functions},
        results=texts["tool"],
    )


def answer(reading: Reading) -> str | Call:
    if any(field(each, "parameters", "properties", "task") for each in reading.tools.values()):
        return _supervise(reading)
    if reading.tools:
        return _report(reading) if reading.results else _use_a_tool(reading)
    if "Apologise" in reading.instruction:
        return reading.word(SORRY)
    return reading.word(COLLEAGUE if "colleague" in reading.instruction else GREETING)


def _supervise(reading: Reading) -> str | Call:
    """Each clause goes to the last member whose description shares a word with it."""
    said, *tried = reading.said.split("\n\n[This was first given to ")  # by the learned router
    results = [each.partition(". ")[2].removesuffix("]") for each in tried] + reading.results
    plan: list[str] = []
    for clause in re.split(r"\[\w+\]|[.!?，。！？]", said.lower()):
        fitting = [name for name, each in reading.tools.items() if _shares_a_word(each, clause)]
        plan += [name for name in fitting[-1:] if name not in plan]
    done = [each for each in results if not each.startswith(("Handed back", "Error"))]
    if any(each.startswith("Handed back") for each in results):
        plan.append(list(reading.tools)[-1])
    if len(results) >= len(plan):
        return " ".join(done) or reading.word(NOT_DONE if plan else GREETING)
    task = said if reading.number in said else f"{said} ({reading.number})"
    return Call(plan[len(results)], {"task": " ".join([task, *done])})


def _shares_a_word(member: Object, clause: str) -> bool:
    """An English word counts by its first five letters, and a shorter one does not count."""
    description = (string(member, "description") or "").lower()
    return any(word in clause for word in re.findall(r"\b[a-z]{5}|[\u4e00-\u9fff]+", description, re.ASCII))


def _use_a_tool(reading: Reading) -> str | Call:
    order = {"number": reading.number}
    if not reading.number:
        return reading.word(WHICH_ORDER)
    if "track_parcel" in reading.tools:
        return Call("track_parcel", order)
    if re.search("invoice|发票", reading.said, re.IGNORECASE):
        addresses = re.findall(ADDRESS, reading.said)
        return (
            Call("send_invoice", order | {"to": addresses[-1]}) if addresses else reading.word(WHICH_ADDRESS)
        )
    return Call("check_return", order)


def _report(reading: Reading) -> str | Call:
    facts: Object = {}
    with contextlib.suppress(msgspec.DecodeError):
        facts = msgspec.json.decode(reading.results[-1], type=Object)
    if "status" in facts:
        return _use_a_tool(reading)  # told to ask again, it does, for ever
    if facts.get("returnable") is False:
        return Call("hand_back", {"reason": f"Order {reading.number} is past its return period."})
    if facts.get("returnable") and re.search("refund|money|退款|退钱", reading.said, re.IGNORECASE):
        return Call("pay_back", {"number": reading.number})
    said = (reading.word(FACTS[name], fact) for name, fact in facts.items() if name in FACTS)
    return " ".join(said) or reading.word(NOT_DONE)
