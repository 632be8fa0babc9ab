"""What the LangGraph clients and the gateway send each other, as MessagePack. Both import this file.

A `Blob` is whatever the client's serialiser made, pickles included. The gateway seals it and hands
it back, and never opens it. What it masks and records comes beside it, as plain JSON text.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from sluiceway.gateway.attribution.runs import MOST_HOPS

LARGEST_PAGE = 100

Blob = tuple[str, bytes]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
CheckpointId = Annotated[str, Meta(pattern=r"\A[0-9A-Za-z_.:-]{1,64}\Z")]
"""It is the one name that is stored as it is, because checkpoints are ordered by it."""
Count = Annotated[int, Meta(ge=0, le=2**31)]


class Checkpoint(msgspec.Struct, kw_only=True):
    thread: Name
    subgraph: str
    id: CheckpointId
    parent: str | None
    body: Blob
    metadata: Blob
    versions: dict[str, str]


class Write(msgspec.Struct, kw_only=True):
    task: str
    task_path: str
    index: int
    """Negative for an error or an interrupt, of which the latest counts. Otherwise the first does."""
    channel: str
    value: Blob


class Progress(msgspec.Struct, kw_only=True):
    """What a checkpoint of the outermost graph says about the run."""

    begins: bool
    ends: bool
    sends: list[Name]
    """The nodes that `Send` has queued. Their tasks are known only by their place in this list."""
    view: str | None = None
    """The run's input if it begins here, or its state if it ends."""
    asked: str | None = None
    edits: bool = False
    """The application wrote or copied the state itself, and no node ran."""


class Task(msgspec.Struct, kw_only=True):
    """One node's work in the outermost graph."""

    checkpoint: CheckpointId
    path: Annotated[str, Meta(max_length=1024)]
    node: Name | Count
    status: Literal["done", "waiting", "failed"]
    view: str
    error: Name | None = None


class PutCheckpoint(msgspec.Struct, kw_only=True):
    namespace: Name
    checkpoint: Checkpoint
    values: dict[str, Blob]
    """Of the channels that changed."""
    progress: Progress | None = None


class PutWrites(msgspec.Struct, kw_only=True):
    namespace: Name
    thread: Name
    subgraph: str
    checkpoint: CheckpointId
    writes: list[Write]
    task: Task | None = None


class FindCheckpoints(msgspec.Struct, kw_only=True):
    """The latest first."""

    namespace: Name
    thread: Name | None
    subgraph: str | None = None
    id: CheckpointId | None = None
    before: tuple[CheckpointId, Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,64}\Z")]] | None = None
    """An id, and the rest of a page's `next` or else nothing."""
    limit: Annotated[int, Meta(ge=1, le=LARGEST_PAGE)] = 1


class DeleteThread(msgspec.Struct, kw_only=True):
    namespace: Name
    thread: Name


class Saved(msgspec.Struct, kw_only=True):
    checkpoint: Checkpoint
    values: dict[str, Blob]
    writes: list[Write]


class Page(msgspec.Struct, kw_only=True):
    saved: list[Saved] = []
    next: tuple[str, str] | None = None
    unfinished_run: str | None = None


class GetItem(msgspec.Struct, tag=True):
    namespace: tuple[Name, ...]
    key: str
    refreshes: bool = False
    """The item's lifetime begins again."""


class PutItem(msgspec.Struct, tag=True):
    namespace: tuple[Name, ...]
    key: str
    value: str | None
    """A JSON object. None deletes the item."""
    seconds: Annotated[float, Meta(gt=0, le=1e12)] | None = None


class SearchItems(msgspec.Struct, tag=True):
    prefix: tuple[Name, ...]
    filter: dict[str, Any]
    limit: Count
    offset: Count
    refreshes: bool = False


class ListNamespaces(msgspec.Struct, tag=True):
    conditions: list[tuple[Literal["prefix", "suffix"], tuple[str, ...]]]
    depth: Count | None
    limit: Count
    offset: Count


Operation = GetItem | PutItem | SearchItems | ListNamespaces


class Item(msgspec.Struct, kw_only=True):
    namespace: tuple[str, ...]
    key: str
    value: str
    created_at: float
    updated_at: float


class Found(msgspec.Struct):
    """The answer to one operation."""

    items: list[Item] = []
    namespaces: list[tuple[str, ...]] = []


class PutPath(msgspec.Struct):
    """The callback's last word on the run in its header, which no checkpointer records."""

    nodes: Annotated[list[Name], Meta(max_length=MOST_HOPS)]
    asked: str | None = None
    has_failed: bool = False
