"""How many tokens a request has. Each slice is tokenised at most once, and only when it is needed."""

import asyncio

from sluiceway.gateway.llm.request import ModelRequest
from sluiceway.gateway.llm.slices import Slice
from sluiceway.metering.media import UNKNOWN_TOKENS, Media
from sluiceway.metering.models import Model
from sluiceway.metering.quotes import CostFactors
from sluiceway.metering.tokens import EXACT_CHARACTERS, HUGE_CHARACTERS, TextSize, TokenCounter

USUAL_STORED_TOKENS = 32_000
"""Stands in estimates for stored input of unknown size."""


class TokenEstimate:
    def __init__(
        self, request: ModelRequest, factors: CostFactors, stored_tokens: int, counter: TokenCounter
    ) -> None:
        self._request = request
        self._counter = counter
        self._slices = request.slices
        self.stored_tokens = UNKNOWN_TOKENS if factors.continues_unseen else stored_tokens
        self.token_ids = sum([each.outline.token_ids for each in self._slices])
        stored = self.stored_tokens if self.stored_tokens < UNKNOWN_TOKENS else USUAL_STORED_TOKENS
        self._unseen = stored + self.token_ids + factors.hidden_tokens
        self.text = TextSize.total([each.outline.size for each in self._slices])

    @property
    def media(self) -> list[Media]:
        return [media for each in self._slices for media in each.outline.media]

    @property
    def opaque_tokens(self) -> int:
        return sum([each.outline.opaque_tokens for each in self._slices])

    def rough(self) -> int:
        return self.text.rough_tokens() + self._unseen

    def likely(self) -> int:
        """Long new text is judged by samples, so that no stream stalls."""
        if self._new_characters() <= EXACT_CHARACTERS:
            self._count()
        sampled = self._counter.count(
            text for each in self._uncounted() for text in self._request.texts(each)
        )
        return sum([each.outline.size.tokens or 0 for each in self._slices]) + sampled + self._unseen

    async def most(self, model: Model) -> int:
        """The most tokens that its text comes to for this model."""
        await self._counter.loading()
        if self._new_characters() <= EXACT_CHARACTERS:
            self._count()
        elif self._new_characters() <= HUGE_CHARACTERS:
            await asyncio.to_thread(self._count)
        else:
            async with self._counter.huge_turn:
                await asyncio.to_thread(self._count)
        return TextSize.total([each.outline.size for each in self._slices]).most_tokens(model)

    def _uncounted(self) -> list[Slice]:
        return [each for each in self._slices if each.outline.size.tokens is None]

    def _new_characters(self) -> int:
        return sum([each.outline.size.characters for each in self._uncounted()])

    def _count(self) -> None:
        for each in self._uncounted() if self._counter.is_loaded else ():
            each.outline.size = self._counter.measure(self._request.texts(each))
