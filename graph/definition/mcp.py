"""The tools of an MCP server, for agents and nodes."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from sluiceway.graph.calls import ToolDefinition
from sluiceway.graph.codec import Codec, plain
from sluiceway.graph.definition.parts import Callee, Part
from sluiceway.graph.definition.tools import Tool
from sluiceway.graph.errors import GraphError
from sluiceway.graph.execution.calling import patiently
from sluiceway.graph.execution.durable import once
from sluiceway.graph.execution.frame import Frame
from sluiceway.graph.user_types.parameters import Parameters
from sluiceway.graph.user_types.user_type import UserType
from sluiceway.policy.decisions import matches
from sluiceway.store.records.base import Json

_RUN = "\0run"
"""The parameter that takes the `RunInfo`, under a name that no schema has."""


class Mcp(Part):
    """An MCP server from the config. Among an agent's `tools`, it stands for those that the server lists.

    `tools` narrows them, and a person approves each call of those in `approval`. Both take patterns.
    """

    _kind = "mcp"

    def __init__(self, server: str, *, tools: Sequence[str] = ("*",), approval: Sequence[str] = ()) -> None:
        if isinstance(tools, str) or isinstance(approval, str):
            raise GraphError("`tools` and `approval` take lists of names.")
        self.name = server
        self._patterns = tuple(tools)
        self._approval = tuple(approval)
        self._side_effect = True

    def tool(self, name: str, *, side_effect: bool = True) -> Tool[..., Any]:
        """One tool, for `ctx.call`, which takes its arguments by name and returns its result as text."""
        return _McpTool(self, ToolDefinition(name, is_read_only=not side_effect))

    def _callees(self) -> Sequence[Callee]:
        return [("mcp", self.name)]

    def _outline(self) -> object:
        return self._approval

    async def _listed(self, frame: Frame) -> list[Tool[..., Any]]:
        """The list is journaled, so a resumed run offers the model the same tools."""
        listing = functools.partial(frame.run.services.tools.list, frame.caller, self.name)
        listed = await once(frame, functools.partial(patiently, frame, listing), Codec(list[ToolDefinition]))
        return [_McpTool(self, each) for each in listed if matches(self._patterns, each.name)]


class _McpTool(Tool[..., Any]):
    def __init__(self, server: Mcp, definition: ToolDefinition) -> None:
        # Text in the closure is what tells one tool's code from another's after a deploy.
        origin, name = server.name, definition.name

        async def call(**arguments: Any) -> str:
            frame: Frame = arguments.pop(_RUN)._frame.calling(checks_calls=True)  # `_use` has held it
            tools, named = frame.run.services.tools, msgspec.structs.replace(definition, name=name)
            return await patiently(frame, lambda: tools.call(frame.caller, origin, named, plain(arguments)))

        approval = matches(server._approval, name)
        super().__init__(call, name="mcp", side_effect=not definition.is_read_only, approval=approval)
        self.name, self.description = name, definition.description  # MCP allows longer names than we do
        self._server, self._run_parameters = origin, [_RUN]
        self._parameters = _AnyParameters(definition.schema)


class _ByName(inspect.BoundArguments):
    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(self.arguments)


class _AnyParameters(Parameters):
    """The server checks them against its schema, and their names need not be Python's."""

    def __init__(self, schema: dict[str, Json]) -> None:
        super().__init__(inspect.signature(lambda **_: None), {}, ())
        self.schema = {"type": "object", "properties": {}} | schema

    @property
    def codec(self) -> UserType:
        return _any_object()

    def is_default(self, name: str, value: Any) -> bool:
        return False

    def corrected(self, current: Mapping[str, Any], changes: Mapping[str, Json]) -> dict[str, Any]:
        return dict(changes)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        if args:
            raise GraphError("An MCP tool takes its arguments by name.")
        return _ByName(self._signature, OrderedDict(kwargs))


@functools.cache
def _any_object() -> UserType:
    return UserType(dict[str, Any])
