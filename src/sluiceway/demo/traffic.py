"""The demo's clients. They reach the gateway over HTTP, with the tenants' keys, as any others would."""

import asyncio
from collections.abc import Callable

from sluiceway.conversation.values import Object, string
from sluiceway.demo import messages
from sluiceway.demo.stage import Stage
from sluiceway.evals.labels.files import LabelRow
from sluiceway.evals.labels.stored import add_label
from sluiceway.gateway.upstreams.client import reply_object
from sluiceway.store.errors import SluicewayError

AT_ONCE = 4
LEFT_WAITING = "Please refund order A1001, and confirm to ada.quill@example.com."
COMPLAINT = "That is not what I asked. 答非所问，请打13800138000联系我。"
SCORED_OF_EACH_KIND = 3


class Clients:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._served: dict[bool, list[tuple[str, str, str]]] = {True: [], False: []}
        """The tenant, run and end user of the runs that took their labelled route, and of the others."""

    async def serve_customers(self, stop: asyncio.Event, on_reply: Callable[[], None]) -> None:
        """Send every message and approve its refund. A label is stored only once its run has ended."""
        waiting = iter(enumerate(messages.customers(), 1))

        async def serve_some() -> None:
            for number, row in waiting:
                if stop.is_set():
                    return
                await self._serve(row, f"customer-{number}")
                on_reply()

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(AT_ONCE):
                    group.create_task(serve_some())
        except* SluicewayError as errors:
            raise errors.exceptions[0] from None

    async def check_model(self) -> None:
        """One call, so that a wrong address, key or name is one clear line."""
        model = self._stage.model
        status, reply = await self._chat("acme", "fast")
        if status != 200:
            cause = " ".join((string(reply, "error", "message") or "It gave no reason.").split())[:300]
            raise SluicewayError(f"A call to `{model.name}` at {model.url} failed with {status}: {cause}")

    async def leave_a_refund_waiting(self) -> None:
        await self._run("acme", "/v1/runs", {"graph": "support", "input": LEFT_WAITING}, "customer-0")

    async def leave_scores(self) -> None:
        for is_right, served in self._served.items():
            for tenant, run, user in served[-SCORED_OF_EACH_KIND:]:
                said = {"run": run, "score": int(is_right), "comment": None if is_right else COMPLAINT}
                await self._run(tenant, "/v1/feedback", said, user)

    async def ask_for_a_forbidden_model(self) -> None:
        await self._chat("globex", "premium")

    async def _serve(self, row: LabelRow, user: str) -> None:
        tenant, gateway = str(row.tenant), self._stage.gateway
        run = await self._run(tenant, "/v1/runs", {"graph": "support", "input": row.input}, user)
        while run["approvals"]:
            path = f"/v1/runs/{run['id']}/approvals/{run['approvals'][0]['id']}"
            run = await self._run(f"{tenant}-ops", path, {"approve": True}, user)
        self._served[tuple(run["route"]) == row.expected].append((tenant, run["run_id"], user))
        await add_label(
            gateway.store, tenant, run["run_id"], row.expected, "file", authority=gateway.authority
        )

    async def _run(self, key: str, path: str, body: Object, user: str) -> Object:
        status, reply = await self._post(key, path, body, {"x-sluiceway-user": user})
        if status != 200:
            raise SluicewayError(
                f"The gateway refused {key} with {status}: {string(reply, 'error', 'message')}"
            )
        return reply

    async def _chat(self, key: str, model: str) -> tuple[int, Object]:
        body = {"model": model, "messages": [{"role": "user", "content": "Reply with one word: ready."}]}
        return await self._post(key, "/v1/chat/completions", body, {"x-sluiceway-agent": "probe"})

    async def _post(self, key: str, path: str, body: Object, tags: dict[str, str]) -> tuple[int, Object]:
        stage = self._stage
        headers = {"authorization": f"Bearer {stage.keys[key]}", **tags}
        async with stage.http.post(stage.url + path, json=body, headers=headers) as response:
            return response.status, reply_object(await response.read()) or {}
