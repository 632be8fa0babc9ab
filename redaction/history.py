"""How a conversation's earlier turns went upstream, so that they go the same way again.

Signed thinking and prompt caches need that, and a later turn can reveal a value that an earlier one holds.
Each turn leaves one row in the vault, under a digest of the whole prompt, so any replica finds it in any run.
"""

import hashlib
import time
from collections.abc import Sequence

import msgspec

from sluiceway.redaction import vault
from sluiceway.redaction.cache import Cache
from sluiceway.redaction.scope import Scope
from sluiceway.redaction.spans import Span, merged
from sluiceway.store.database import Row, Tx

_encode = msgspec.json.Encoder().encode


class Turns(msgspec.Struct, frozen=True):
    """The shape of a conversation, as positions in a list of parts that opens with its prompt, in order."""

    replies: Sequence[range]
    """What the model wrote. An earlier request ended where each begins."""
    end: int
    """The parts from here on, such as metadata, are no part of the prompt."""


class _Turn(msgspec.Struct, array_like=True):
    format: int
    since: int
    """The first part that was new in the turn."""
    spans: dict[int, list[Span]]
    """For each part in which more was masked than it shows by itself."""


_decode = msgspec.json.Decoder(_Turn).decode


Recalled = Cache[tuple[int, dict[int, list[Span]]]]
"""For a prompt that was sent lately, `settled` and `spans` as its earlier turns left them."""


class History:
    def __init__(
        self, scope: Scope, digests: Sequence[bytes], turns: Turns | None, recalled: Recalled
    ) -> None:
        self.replies = turns.replies if turns else ()
        self.settled = 0
        """The parts before this one have been sent, and answered."""
        self.spans: dict[int, list[Span]] = {}
        self.places: dict[str, int] = {}
        """Where the row of each turn that is to be read would be, and the number of parts that it had."""
        self._scope = scope
        self._recalled = recalled
        self._end = turns.end if turns else 0
        self._stored: set[str] = set()
        # Under `block` a known value is refused, so nothing that is sent depends on the run.
        if turns and scope.settings.upstream != "block":
            self._find_places(digests)

    def read(self, tx: Tx) -> list[Row]:
        return vault.read_places(tx, self._scope, list(self.places))

    def recall(self, rows: Sequence[Row]) -> None:
        for place, owner, digest, sealed, keys in sorted(rows, key=lambda row: self.places[row[0]]):
            turn, end = _decode(keys.unseal(sealed, "vault", place, owner, digest)), self.places[place]
            self._stored.add(digest)
            for at, spans in turn.spans.items():
                self.spans[at] = merged([*self.spans.get(at, ()), *spans])
            if turn.since <= self.settled and end < self._end:  # retention may have left a gap
                self.settled = max(self.settled, end)
        if self.settled:
            weight = 600 + sum([100 + 150 * len(spans) for spans in self.spans.values()])
            self._recalled.put(self._key, (self.settled, self.spans), weight)

    def rows(self, spans: dict[int, list[Span]]) -> list[Row]:
        """The row for this turn, unless the database has it."""
        if not self.places:
            return []
        keys, place = self._scope.keys, next(iter(self.places))
        new = {at: each for at, each in spans.items() if self.settled <= at < self._end}
        plain = _encode(_Turn(vault.FORMAT, self.settled, new))
        if (digest := keys.digest(place, plain)) in self._stored:
            return []
        return [(keys.tenant, place, vault.NOBODY, digest, self._scope.user_id or "", time.time(), plain)]

    def _find_places(self, digests: Sequence[bytes]) -> None:
        """From the last turn that this process saw, since it has read the rows of those before."""
        scope, done, prompts = self._scope, 0, []
        prompt = hashlib.sha256(_encode((scope.keys.tenant, scope.key, scope.user_id, scope.settings)))
        for end in (*[reply.start for reply in self.replies], self._end):
            prompt.update(b"".join(digests[done:end]))
            prompts.append((prompt.digest(), done := end))
        self._key = prompts[-1][0]
        for key, end in reversed(prompts):
            self.places[scope.keys.digest("vault turn", key)] = end
            if earlier := self._recalled.pop(key):
                self.settled, self.spans = earlier[0], earlier[1].copy()
                break
