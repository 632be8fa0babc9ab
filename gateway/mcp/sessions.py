"""What a client is handed and later hands back: sessions, tasks, and the state of a call or a stream.

Tenants share a server's credential, so the server cannot keep them apart. Sessions and tasks are rows of the
ownership table, and the rest is sealed, so any worker or replica can take the next request.
"""

import base64
import secrets

import msgspec

from sluiceway.conversation.values import Object
from sluiceway.policy.identity import Caller
from sluiceway.policy.ownership import Ownership
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json
from sluiceway.store.sealing import BrokenSeal, TenantKeys


class Session(msgspec.Struct):
    id: str
    """The one that the client knows."""
    params: Object
    """The client's `initialize`, which is sent again if the server loses the session."""
    upstream_id: str | None = None


class Task(msgspec.Struct):
    tool: str | None
    run_id: str


class Owned:
    """One caller's sessions, tasks and sealed values at one server."""

    def __init__(self, ownership: Ownership, keys: TenantKeys, caller: Caller, server: str) -> None:
        self._ownership, self._keys, self.caller, self._server = ownership, keys, caller, server
        self._sessions, self._tasks = f"mcp session {server}", f"mcp task {server}"

    async def begin(self, params: Object, upstream_id: str | None) -> Session:
        await self.save(session := Session(secrets.token_urlsafe(24), params, upstream_id))
        return session

    async def session(self, id_: str) -> Session:
        found = (await self._ownership.look_up(self.caller, self._sessions, [id_])).own.get(id_)
        if found is None:
            raise Refusal(404, "session_not_found", "No such session. Initialize a new one.")
        return msgspec.convert(found, Session)

    async def save(self, session: Session) -> None:
        await self._ownership.claim(self.caller, self._sessions, [session.id], session)

    async def end(self, session: Session) -> None:
        await self._ownership.claim(self.caller, self._sessions, [session.id], None)

    async def leave_answer(self, session: Session, answer: Object) -> None:
        """For a question that another worker's process asked."""
        await self._ownership.claim(self.caller, f"mcp answer {session.id}", [str(answer["id"])], answer)

    async def take_answers(self, session: Session, ids: list[str]) -> list[Object]:
        space = f"mcp answer {session.id}"
        if found := (await self._ownership.look_up(self.caller, space, ids)).own:
            await self._ownership.claim(self.caller, space, list(found), None)
        return list(filter(None, found.values()))

    async def cancel(self, session: Session, request_id: Json) -> None:
        """For a call that is held, perhaps by another worker, and that its server has yet to hear of."""
        await self._ownership.claim(self.caller, f"mcp cancelled {session.id}", [str(request_id)])

    async def is_cancelled(self, session: Session, request_id: Json) -> bool:
        found = await self._ownership.look_up(self.caller, f"mcp cancelled {session.id}", [str(request_id)])
        return bool(found.own)

    async def claim_task(self, id_: str, task: Task) -> None:
        await self._ownership.claim(self.caller, self._tasks, [id_], task)

    async def tasks(self, ids: list[str]) -> dict[str, Task]:
        """A task that a server gave to two tenants is open to neither."""
        claims = await self._ownership.look_up(self.caller, self._tasks, ids)
        return {id_: msgspec.convert(it, Task) for id_, it in claims.own.items() if id_ not in claims.shared}

    def seal(self, value: Json, *purpose: str) -> str:
        sealed = self._keys.seal(msgspec.json.encode((self.caller.user_id, value)), self._server, *purpose)
        return base64.urlsafe_b64encode(sealed).decode()

    def unseal(self, text: str, *purpose: str) -> Json:
        """None unless it was sealed for this tenant, end user, server and purpose."""
        try:
            sealed = base64.b64decode(text, b"-_", validate=True)
            user_id, value = msgspec.json.decode(self._keys.unseal(sealed, self._server, *purpose))
        except (BrokenSeal, ValueError):
            return None
        return value if self.caller.may_see(user_id) else None
