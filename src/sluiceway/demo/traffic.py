"""The demo's clients. They reach the gateway over HTTP, with the tenants' keys, as any others would."""

import asyncio

from sluiceway.conversation.values import Object, string
from sluiceway.demo import messages
from sluiceway.demo.stage import Stage
from sluiceway.evals.labels.files import LabelRow, conversations
from sluiceway.gateway.upstreams.client import reply_object
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.base import new_id

COMPLAINT = "That is not what I asked. 答非所问。"
LEFT_WAITING = {"acme": "Please refund order A1001.", "globex": "我是李娜，订单A1008到哪了？请把发票发给我。"}


class Clients:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    async def ask(self, tenant: str, user: str, text: str | None, thread: str | None = None) -> Object:
        return await self._ok(tenant, "/v1/runs", {"graph": "support", "input": text, "thread": thread}, user)

    async def decide(self, tenant: str, run: Object, approve: bool) -> Object:
        path = f"/v1/runs/{run['id']}/approvals/{run['approvals'][0]['id']}"
        return await self._ok(f"{tenant}-ops", path, {"approve": approve})

    async def latest(self, tenant: str, run: Object) -> Object:
        return await self._ok(tenant, f"/v1/runs/{run['id']}")

    async def serve_customers(self, first_user: int) -> None:
        """Play every conversation, approve its refunds, and label and score each of its runs."""
        threads = enumerate(conversations(messages.customers()), first_user)

        async def serve_some() -> None:
            for number, rows in threads:
                thread = new_id("thread")
                for row in rows:
                    await self._serve(row, f"customer-{number}", thread)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(4):
                    group.create_task(serve_some())
        except* SluicewayError as errors:
            raise errors.exceptions[0] from None

    async def leave_work_for_the_console(self) -> None:
        """Two approvals to decide, and a denial to look into."""
        for tenant, text in LEFT_WAITING.items():
            await self.ask(tenant, "customer-19", text)
        await self._chat("globex", "premium")

    async def check_model(self) -> None:
        """One call, so that a wrong address, key or name is one clear line."""
        model = self._stage.model
        status, reply = await self._chat("acme", "fast")
        if status != 200:
            cause = " ".join((string(reply, "error", "message") or "It gave no reason.").split())[:300]
            raise SluicewayError(f"A call to `{model.name}` at {model.url} failed with {status}: {cause}")

    async def _serve(self, row: LabelRow, user: str, thread: str) -> None:
        tenant = str(row.tenant)
        run = await self.ask(tenant, user, row.input, thread)
        while run["approvals"]:
            run = await self.decide(tenant, run, True)
        is_right = tuple(run["route"]) == row.expected
        score = {"score": int(is_right), "comment": None if is_right else COMPLAINT}
        await self._ok(tenant, "/v1/feedback", {"run": run["run_id"], "expected": row.expected} | score, user)

    async def _ok(self, key: str, path: str, body: Object | None = None, user: str | None = None) -> Object:
        status, reply = await self._send(key, path, body, {"x-sluiceway-user": user} if user else {})
        if status != 200:
            cause = string(reply, "error", "message")
            raise SluicewayError(f"The gateway refused {key} with {status}: {cause}")
        return reply

    async def _chat(self, key: str, model: str) -> tuple[int, Object]:
        body = {"model": model, "messages": [{"role": "user", "content": "Reply with one word: ready."}]}
        return await self._send(key, "/v1/chat/completions", body, {"x-sluiceway-agent": "probe"})

    async def _send(
        self, key: str, path: str, body: Object | None, tags: dict[str, str]
    ) -> tuple[int, Object]:
        stage, method = self._stage, "POST" if body else "GET"
        headers = {"authorization": f"Bearer {stage.keys[key]}", **tags}
        async with stage.http.request(method, stage.url + path, json=body, headers=headers) as response:
            return response.status, reply_object(await response.read()) or {}
