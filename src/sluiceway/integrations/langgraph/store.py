"""A store whose items are the tenant's own state in the gateway."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.store.base import BaseStore, GetOp, Item, Op, PutOp, Result, SearchItem, SearchOp

from sluiceway.gateway.langgraph import messages
from sluiceway.gateway.langgraph.messages import Found
from sluiceway.integrations.langgraph.callback import end_user
from sluiceway.integrations.langgraph.link import Link, Post
from sluiceway.integrations.tagging import tag_headers


class GatewayStore(BaseStore):
    """A namespace's first label is a state namespace, which the policy's `state` must grant."""

    supports_ttl = True

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, user: str | None = None
    ) -> None:
        self._link = Link(url, api_key)
        self._user = user

    def close(self) -> None:
        self._link.close()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        asked = list(ops)
        return list(map(_result, asked, self._link.send(self._post(asked), list[Found])))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        asked = list(ops)
        return list(map(_result, asked, await self._link.asend(self._post(asked), list[Found])))

    def _post(self, ops: list[Op]) -> Post:
        user = end_user(var_child_runnable_config.get()) or self._user
        return Post("store", [_operation(each) for each in ops], tag_headers(user=user))


def _operation(op: Op) -> messages.Operation:
    if isinstance(op, GetOp):
        return messages.GetItem(op.namespace, op.key, op.refresh_ttl)
    if isinstance(op, PutOp):
        value = None if op.value is None else msgspec.json.encode(dict(op.value)).decode()
        return messages.PutItem(op.namespace, op.key, value, None if op.ttl is None else op.ttl * 60)
    if isinstance(op, SearchOp):
        return messages.SearchItems(op.namespace_prefix, op.filter or {}, op.limit, op.offset, op.refresh_ttl)
    conditions = [(each.match_type, each.path) for each in op.match_conditions or ()]
    return messages.ListNamespaces(conditions, op.max_depth, op.limit, op.offset)


def _result(op: Op, found: Found) -> Result:
    if isinstance(op, GetOp):
        return Item(**_fields(found.items[0])) if found.items else None
    if isinstance(op, SearchOp):
        return [SearchItem(**_fields(each)) for each in found.items]
    return None if isinstance(op, PutOp) else found.namespaces


def _fields(item: messages.Item) -> dict[str, Any]:
    return {
        "namespace": item.namespace,
        "key": item.key,
        "value": msgspec.json.decode(item.value),
        "created_at": datetime.fromtimestamp(item.created_at, UTC),
        "updated_at": datetime.fromtimestamp(item.updated_at, UTC),
    }
