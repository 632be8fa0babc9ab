"""A batch's requests. Each is authorized, masked and limited as if it had been sent alone."""

import asyncio
import codecs
import contextlib
from collections.abc import AsyncIterator, Iterator
from decimal import Decimal

import msgspec
from msgspec import Raw
from multidict import MultiMapping

from sluiceway.conversation.values import Object
from sluiceway.gateway.http.json import parse_as
from sluiceway.gateway.llm.call import Models
from sluiceway.gateway.llm.chat import Chat, Completions, Embeddings
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.endpoints.call import cannot_mask
from sluiceway.gateway.llm.endpoints.contexts import NativeCall
from sluiceway.gateway.llm.endpoints.uploads import Spool
from sluiceway.gateway.llm.messages import Messages
from sluiceway.gateway.llm.request import ModelRequest
from sluiceway.gateway.llm.responses import Responses
from sluiceway.gateway.llm.target import ModelTarget
from sluiceway.gateway.pipeline.state import Attempt
from sluiceway.metering.budgets import Hold
from sluiceway.metering.prices import BATCH
from sluiceway.policy.decisions import Kind
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal, bad_request

MOST_LINES = 100_000
APIS: dict[str, type[ModelRequest]] = {api.path: api for api in (Chat, Completions, Embeddings, Responses)}


class Plan(msgspec.Struct):
    """What was learnt of the requests. It is kept with their file, until a batch is made of that."""

    path: str = ""
    alias: str = ""
    needs: set[tuple[Kind, str]] = set()
    input_tokens: int = 0
    most: int | None = None
    """The most that they can cost, in picodollars. None where no budget has given them limits."""


class _FileLine(msgspec.Struct):
    custom_id: str | int
    url: str
    body: Raw
    method: str = "POST"


class _Request(msgspec.Struct):
    custom_id: str
    params: Raw


class _Requests(msgspec.Struct, forbid_unknown_fields=True):
    requests: list[_Request]


_file_line, _requests = msgspec.json.Decoder(_FileLine), msgspec.json.Decoder(_Requests)


class _Line(NativeCall):
    takes_defaults = True

    def reaches(self, to: Destination) -> bool:
        if self.parsed.path in (Completions.path, Embeddings.path):  # which no `api` names
            return to.alias == self.parsed.model and (to.speaks("chat") or to.speaks("responses"))
        return to.alias == self.parsed.model and super().reaches(to)

    @property
    def what(self) -> str:
        return f"a batch for {self.parsed.path}"


class Moved(Exception):
    """A request uses an id at another upstream than the earlier ones were written for."""

    def __init__(self, homes: list[Destination]) -> None:
        self.homes = homes


class Lines:
    def __init__(
        self, models: Models, caller: Caller, headers: MultiMapping[str], homes: list[Destination]
    ) -> None:
        self._models, self._caller, self._headers = models, caller, headers
        self.plan = Plan(most=0 if models.core.pipeline.is_capped(caller) else None)
        self.homes = homes
        """The upstreams that can take every request so far. They are written for the first."""

    async def rewrite_file(self, given: Spool, written: Spool, longest: int) -> None:
        """OpenAI's form: a file with one request on each line."""
        await require_readable_results(self._models, self._caller)
        number = 0
        async for raw in split_lines(given.chunks(), longest):
            number += 1
            if not (raw := raw.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            with _naming("Line", number):
                if b"\0" in raw[:4]:
                    raise bad_request("The file must be saved as UTF-8.")
                line = parse_as(_file_line, raw, "It must be an object with `custom_id`, `url` and `body`.")
                if (api := APIS.get(line.url.removeprefix("/v1"))) is None:
                    raise bad_request(f"`url` must be one of {', '.join(f'/v1{each}' for each in APIS)}.")
                line.body = await self._rewrite(api, line.body)
            written.write(msgspec.json.encode(line) + b"\n")
        if not self.homes:
            raise bad_request("The batch has no requests.")

    async def rewrite_list(self, raw: bytes) -> Object:
        """Anthropic's form: one body that lists them all."""
        await require_readable_results(self._models, self._caller)
        given = parse_as(
            _requests, raw, "The body must have only `requests`, each with `custom_id` and `params`."
        )
        for number, each in enumerate(given.requests, 1):
            with _naming("Request", number):
                each.params = await self._rewrite(Messages, each.params)
        if not self.homes:
            raise bad_request("The batch has no requests.")
        return {"requests": given.requests}

    async def _rewrite(self, api: type[ModelRequest], raw: Raw) -> Raw:
        models, plan, path = self._models, self.plan, api.path
        request = await models.parse(api, self._caller, bytes(raw), self._headers)
        plan.path, plan.alias = plan.path or path, plan.alias or request.model
        if (path, request.model) != (plan.path, plan.alias):
            raise bad_request("All of a batch's requests must have the same model and endpoint.")
        line = _Line(models, request)
        state = await models.core.pipeline.prepare(self._caller, line)
        able = {to.upstream_name: to for to in line.admitted.destinations if line.reaches(to)}
        homes = self.homes or models.access.balancer.paused_last(self._caller.tenant, list(able.values()))
        self.homes = [to for to in homes if to.upstream_name in able]
        if not self.homes:
            raise bad_request("It uses an id at another upstream than an earlier request does.")
        if (chosen := homes[0].upstream_name) not in able:
            raise Moved(self.homes)
        target, hold = next(each for each in state.targets if each.upstream == chosen), None
        assert isinstance(target, ModelTarget) and target.request.factors
        target.request.factors.tier = BATCH
        attempt = Attempt(state, target, 1, False)
        target.estimate(attempt.entry)
        plan.input_tokens += attempt.call.input_tokens
        plan.needs |= {("models", request.model), *line.permissions()}
        if plan.most is not None:
            quote = await target.quote(Decimal(0))
            terms, limit = quote.terms[0], quote.output_limit
            hold = Hold(terms.amount(limit), limit or None, terms.tool_uses)
            plan.most += hold.amount
        body = (await target.encode(attempt.call, hold)).body
        assert isinstance(body, bytes)
        await asyncio.sleep(0)  # other calls go on meanwhile
        return Raw(body)


async def require_readable_results(models: Models, caller: Caller) -> None:
    authority = models.core.authority
    pii = authority.policy(caller.tenant).pii
    if pii.reply == "mask" or pii.upstream == "reversible":
        rule = "pii.reply" if pii.reply == "mask" else "pii.upstream"
        refusal = cannot_mask("A batch's results can be neither masked nor restored", rule)
        await authority.refuse(caller, refusal, observable=False)


async def split_lines(chunks: AsyncIterator[bytes], longest: int) -> AsyncIterator[bytes]:
    begun = bytearray()
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield bytes(begun) + end
            begun.clear()
        begun += rest
        if len(begun) > longest:
            raise Refusal(
                413, "too_large", f"A line is larger than the limit of {longest} bytes (`max_body`)."
            )
    yield bytes(begun)


@contextlib.contextmanager
def _naming(what: str, number: int) -> Iterator[None]:
    if number > MOST_LINES:
        raise Refusal(413, "too_large", f"A batch can have {MOST_LINES} requests.")
    try:
        yield
    except Refusal as refusal:
        refusal.message = f"{what} {number}: {refusal.message}"
        raise
