"""Chat requests that each have their own text, and a load generator that is bounded by a count."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import aiohttp

MODEL = "gpt-4o-mini"
MESSAGE_BYTES = 900
LONGEST_CALL_SECONDS = 90

ENGLISH = (
    "I paid for order {} last week and it has not shipped. ",
    "Could you check where the parcel is now? ",
    "The tracking page has said the same thing since Monday. ",
    "If it cannot come within {} days, I would rather have a refund. ",
    "The last one arrived with a cracked lid, so please pack it well. ",
    "My invoice shows a charge of ${} that I do not recognise. ",
    "Is the blue version back in stock, or should I choose another? ",
    "Thanks for your help, and sorry to write again. ",
)
CHINESE = (
    "我的订单{}上周就付款了，到现在还没有发货。",
    "请帮我查一下物流进度。",
    "页面从周一开始就一直没有更新。",
    "如果{}天内到不了，我想申请退款。",
    "上次收到的盖子是裂的，这次请包装好一点。",
    "账单上有一笔{}元的费用，我不清楚是什么。",
    "蓝色的那款补货了吗，还是要换别的颜色？",
    "麻烦你们了，谢谢。",
)
PERSONAL = (
    ("Write to c{}@example.com.", "Call me on +1 415 555 {:04d}."),
    ("邮箱是c{}@example.com。", "我的手机号是1380013{:04d}。"),
)

Message = dict[str, str]

_numbers = itertools.count()
_random = random.Random(0)


def message(role: str = "user") -> Message:
    """Text that no other message has. Every second one is Chinese, and one in five holds PII."""
    number = next(_numbers)
    is_chinese = number % 2
    parts, size = [f"#{number} "], 0
    while size < MESSAGE_BYTES:
        parts.append(_random.choice(CHINESE if is_chinese else ENGLISH).format(_random.randrange(2, 9999)))
        size += len(parts[-1].encode())
    if number % 5 == 0:
        personal = PERSONAL[is_chinese][number // 10 % 2].format(_random.randrange(10_000))
        parts.insert(len(parts) // 2, f"{personal} ")
    return {"role": role, "content": "".join(parts)}


def history(kilobytes: int) -> list[Message]:
    return [message("assistant" if turn % 2 else "user") for turn in range(kilobytes)]


def chat(messages: Sequence[Message] = ()) -> bytes:
    """About 1 KB, unless it is given the messages."""
    return json.dumps({"model": MODEL, "messages": messages or [message()]}, ensure_ascii=False).encode()


def document(kilobytes: int) -> bytes:
    """One long message."""
    text = "\n".join(each["content"] for each in history(kilobytes))
    return chat([{"role": "user", "content": text}])


def stream(chunks: int, pause_ms: int) -> bytes:
    """The upstream reads the pace from the text, which every gateway passes on."""
    asked = message()
    asked["content"] += f" chunks={chunks} pause={pause_ms}"
    return json.dumps({"model": MODEL, "messages": [asked], "stream": True}, ensure_ascii=False).encode()


@dataclass
class Timings:
    seconds: list[float] = field(default_factory=list)
    longest_gap: float = 0
    """Between two reads of one reply."""
    most_open: int = 0
    """Replies that had begun and not ended."""


async def send(
    url: str, headers: Iterable[dict[str, str]], bodies: Sequence[bytes], connections: int
) -> Timings:
    """Send each body once. A reply that is refused or cut short ends the benchmark."""
    work, timings, now_open = zip(bodies, headers, strict=False), Timings(), 0

    async def call(session: aiohttp.ClientSession, body: bytes, header: dict[str, str]) -> None:
        nonlocal now_open
        began, pieces = time.perf_counter(), []
        async with session.post(url, data=body, headers=header) as reply:
            now_open += 1
            timings.most_open, last = max(timings.most_open, now_open), time.perf_counter()
            while piece := await reply.content.readany():
                pieces.append(piece)
                moment = time.perf_counter()
                timings.longest_gap, last = max(timings.longest_gap, moment - last), moment
            now_open -= 1
        timings.seconds.append(time.perf_counter() - began)
        answer = b"".join(pieces)
        if reply.status != 200 or b"warehouse" not in answer:  # the last word of every canned reply
            raise RuntimeError(f"{url} answered {reply.status}: {answer[-300:]!r}")

    async def one_connection(session: aiohttp.ClientSession) -> None:
        for body, header in work:
            await call(session, body, header)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(LONGEST_CALL_SECONDS),
        headers={"content-type": "application/json", "accept-encoding": "identity"},
    ) as session:
        await asyncio.gather(*(one_connection(session) for _ in range(connections)))
    return timings
