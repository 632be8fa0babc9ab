"""A conversation's earlier messages: notes of what was done, and trimming them to a model's context.

What was done is told in words and not as tool messages, so that no cut can part a call from its result.
"""

import itertools
import re
from collections.abc import Iterable

from sluiceway.graph.codec import as_text
from sluiceway.graph.execution.frame import Message
from sluiceway.graph.views import Action
from sluiceway.metering.tokens import rough_count

NOTE = "note"
"""The role of the runtime's own remarks. A model gets them as the assistant's, which no user can forge."""
PHOTO = "[photo]"
LEFT_OUT = "[Earlier messages are left out.]"
BARRED = "reply_filtered", "pii_blocked"
"""The codes of requests that were refused for their words, as any that repeated them would be."""
FIRST_TURN = "first turn"
"""In a thread's memory: the words of turns before this one were refused, and are no longer sent."""
SMALLEST_ROOM = 100
_TOKENS_PER_MESSAGE = 4

_OUTCOMES = {
    "done": "was done",
    "failed": "failed",
    "unknown": "was begun, and may or may not have happened",
    "pending": "is waiting for a person's approval, and has not been done",
    "rejected": "was not approved",
    "expired": "was not approved in time",
    "withdrawn": "was withdrawn before anybody approved it",
}
_TOLD = re.compile(rf"^\[`[^`\n]+`.* ({'|'.join(_OUTCOMES.values())})[.:]", re.MULTILINE)


def imitates_note(reply: str) -> bool:
    return bool(_TOLD.search(reply))


def told(actions: Iterable[Action], *, details: bool = True) -> str:
    def tell(action: Action) -> str:
        given = f" with {as_text(action.arguments)}" if details and action.arguments else ""
        result = f": {as_text(action.result)}" if details and action.result is not None else "."
        return f"[`{action.name}`{given} {_OUTCOMES[action.status]}{result}]"

    return "\n".join(map(tell, actions))


def note(text: str, actions: Iterable[Action] = ()) -> Message:
    """`bare` is what is left of it where its details may not be sent."""
    actions = list(actions)
    content, bare = (f"{told(actions, details=each)}\n{text}".strip() for each in (True, False))
    return {"role": NOTE, "content": content, "bare": bare}


def only_notes(messages: list[Message]) -> list[Message]:
    return [note(each["bare"]) for each in messages if each["role"] == NOTE]


def as_chat(messages: list[Message]) -> list[Message]:
    """With each note as a part of the assistant's turn."""
    chat: list[Message] = []
    for is_ours, run in itertools.groupby(messages, lambda each: each["role"] in (NOTE, "assistant")):
        same = list(run)
        if is_ours and any(each["role"] == NOTE for each in same):
            same = [{"role": "assistant", "content": "\n\n".join(each["content"] for each in same)}]
        chat += same
    return chat


def with_photo_marks(text: str, photos: int) -> str:
    return f"{text}\n{PHOTO}" if photos and text != PHOTO else text


def without_photo_marks(text: str) -> str:
    return text.removesuffix(f"\n{PHOTO}")


def size_of(message: Message) -> int:
    return rough_count(message["content"]) + _TOKENS_PER_MESSAGE


def fit(messages: list[Message], room: int) -> list[Message]:
    """The latest messages that fit in `room` tokens, after the latest notes among those that do not.

    Each time that they outgrow the room, half of it is cleared. The same cuts are found again on every
    turn, so a request begins as the last one did, and the provider's prompt cache holds until the next cut.
    """
    if sum(map(size_of, messages)) <= room:
        return messages
    if room < SMALLEST_ROOM:
        return []
    for_notes = room // 5
    messages = [_clipped(each, room // 3) for each in messages]
    sizes, first, total = [size_of(each) for each in messages], 0, 0
    for last, size in enumerate(sizes):
        total += size
        if total > room - for_notes:
            while first < last and (total > room // 2 or messages[first]["role"] != "user"):
                total -= sizes[first]
                first += 1
    notes: list[Message] = []
    for at in reversed(range(first)):
        if messages[at]["role"] == NOTE and sizes[at] <= for_notes:
            for_notes -= sizes[at]
            notes.append(messages[at])
    return [note(LEFT_OUT), *reversed(notes), *messages[first:]] if first else messages


def _clipped(message: Message, most: int) -> Message:
    """One long message must not push out all the others."""
    if (size := size_of(message)) <= most:
        return message
    text = message["content"]
    half = len(text) * most // size // 2
    return message | {"content": f"{text[:half]}\n[…]\n{text[len(text) - half :]}"}
