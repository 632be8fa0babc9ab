"""Keeping tenants' tasks, contexts and threads apart at an agent that cannot tell tenants apart.

An id that the agent made is claimed for the caller that it was made for. An id that a caller chose is
swapped for one that only that tenant and end user can arrive at, so that everyone can have a `t1`.
"""

import time
import uuid
from collections.abc import Sequence

import msgspec

from sluiceway.gateway.a2a.progress import Progress
from sluiceway.gateway.a2a.request import Request
from sluiceway.policy.identity import Caller
from sluiceway.policy.ownership import Ownership
from sluiceway.store.records.base import Json, new_id
from sluiceway.store.store import Store


class AgentConversation(msgspec.Struct, kw_only=True):
    """What is noted with a task, for the calls about it that come later."""

    run_id: str
    thread: str
    """Where its masked values are kept, so that another run of the same caller gets them back."""
    chosen: dict[str, str] = {}
    """The ids that the caller chose, by those that the agent was given."""
    tokens: dict[str, float] = {}
    """When the token of each call that set the agent to work on it expires."""

    def restore_ids(self, value: Json) -> bool:
        """Put the caller's ids back, in place. Returns whether there were any."""
        changed, pending = False, [value] if self.chosen else []
        while pending:
            holder = pending.pop()
            if isinstance(holder, dict | list):
                for key, each in holder.items() if isinstance(holder, dict) else enumerate(holder):
                    if isinstance(each, str) and each in self.chosen:
                        holder[key], changed = self.chosen[each], True
                    else:
                        pending.append(each)
        return changed


class Conversations:
    def __init__(self, store: Store, ownership: Ownership) -> None:
        self._store = store
        self._ownership = ownership

    async def of_tasks(self, caller: Caller, agent: str, ids: Sequence[str]) -> dict[str, AgentConversation]:
        """Those among the tasks that are the caller's."""
        return await self._own(caller, _tasks(agent), ids)

    async def join(self, caller: Caller, agent: str, request: Request) -> tuple[Caller, AgentConversation]:
        """Find what the request continues, and give it the ids that the agent knows."""
        task_id = request.task_id
        earlier = (await self.of_tasks(caller, agent, [task_id])).get(task_id) if task_id else None
        if earlier and not caller.run_named:
            caller = msgspec.structs.replace(caller, run_id=earlier.run_id, run_named=True)
        keys = await self._store.keyring.of(caller.tenant)
        chosen, thread = (earlier.chosen, earlier.thread) if earlier else ({}, None)
        known = {shown: given for given, shown in chosen.items()}
        contexts = [(at, "contextId") for at in (request.params, request.message) if at.get("contextId")]
        made = await self._own(caller, _contexts(agent), [at[key] for at, key in contexts])
        for at, key in (*contexts, *request.threads()):
            shown = str(at[key])
            if key == "contextId" and shown in made:
                thread = thread or made[shown].thread
                continue
            digest = keys.digest("a2a conversation", msgspec.json.encode((caller.user_id, shown)))
            at[key] = given = known.get(shown) or str(uuid.UUID(digest, version=4))
            chosen[given], thread = shown, thread or caller.thread or given
        conversation = AgentConversation(
            run_id=earlier.run_id if earlier and not request.is_send else caller.run_id,
            thread=thread or caller.thread or new_id("a2a"),
            chosen=chosen,
            tokens={call: at for call, at in earlier.tokens.items() if at > time.time()} if earlier else {},
        )
        return msgspec.structs.replace(caller, thread=conversation.thread), conversation

    async def claim(
        self, caller: Caller, agent: str, conversation: AgentConversation, progress: Progress
    ) -> None:
        if progress.task_id:
            await self._ownership.claim(caller, _tasks(agent), [progress.task_id], conversation)
        if progress.context_id and progress.context_id not in conversation.chosen:
            await self._ownership.claim(caller, _contexts(agent), [progress.context_id], conversation)

    async def claim_if_free(
        self, caller: Caller, agent: str, conversation: AgentConversation, task_id: str
    ) -> None:
        claims = await self._ownership.look_up(caller, _tasks(agent), [task_id])
        if not (claims.own or claims.foreign):
            await self._ownership.claim(caller, _tasks(agent), [task_id], conversation)

    async def _own(self, caller: Caller, space: str, ids: Sequence[str]) -> dict[str, AgentConversation]:
        if not ids:
            return {}
        claims = await self._ownership.look_up(caller, space, ids)
        own = claims.own.keys() - claims.shared
        return {each: msgspec.convert(claims.own[each], AgentConversation) for each in own}


def _tasks(agent: str) -> str:
    return f"tasks of {agent}"


def _contexts(agent: str) -> str:
    return f"contexts of {agent}"
