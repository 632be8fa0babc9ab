"""Declaring a graph's state: typed fields, in partitions, with reducers."""

import enum
import typing
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, dataclass_transform

import msgspec
from msgspec import inspect as types

from sluiceway.graph.errors import GraphError
from sluiceway.policy.yaml_files import suggestion

T = TypeVar("T")
K = TypeVar("K")
UNSET: Any = msgspec.UNSET


@dataclass_transform(kw_only_default=True)
class State:
    """Subclass it and annotate the fields. A field whose type is a State is a partition.

    A run's input goes to `input` and its result comes from `output`. Either may be a partition.
    """

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)


class Text(State):
    """The state of a graph that needs only its input and its output."""

    input: str
    output: str


class Mark(enum.Enum):
    PERSONAL = "personal"
    KEPT = "kept"


Personal = Annotated[T, Mark.PERSONAL]
"""Its text is masked wherever it turns up later in the run, even where no detector would know it."""
Kept = Annotated[T, Mark.KEPT]
"""It starts with the value that the thread's last run left in it."""


def append(old: list[T], new: list[T]) -> list[T]:
    return old + new


def merge(old: dict[K, T], new: dict[K, T]) -> dict[K, T]:
    return old | new


@dataclass(frozen=True, slots=True, eq=False)
class Field:
    name: str
    type: Any
    default: Any
    reducer: Callable[[Any, Any], Any] | None
    personal: bool
    kept: bool
    shareable: bool
    """Its values can be frozen. Any others are copied for each reader."""


class Schema:
    def __init__(self, state: type[State]) -> None:
        if not is_state(state):
            raise GraphError(f"A graph's state must be a subclass of State, not {state!r}.")
        self.state = state
        self.fields = {field.name: field for field in _fields(state, "")}
        self.partitions: dict[str, list[Field]] = {}
        for name, field in self.fields.items():
            while name := name.rpartition(".")[0]:
                self.partitions.setdefault(name, []).append(field)
        names = [*self.fields, *self.partitions]
        endings = Counter(name.rpartition(".")[2] for name in names)
        short = {ending: name for name in names if endings[ending := name.rpartition(".")[2]] == 1}
        self._names = short | {name: name for name in names}

    def find(self, name: str) -> str | None:
        """The full name of a field or partition. The last part alone will do, where only one has it."""
        return self._names.get(name)

    def resolve(self, name: str, node: str, verb: str) -> str:
        if full := self.find(name):
            return full
        if alike := [f"`{each}`" for each in self.fields if each.endswith(f".{name}")]:
            raise GraphError(f"The node `{node}` {verb} `{name}`, which could be {' or '.join(alike)}.")
        raise GraphError(
            f"The node `{node}` {verb} `{name}`, which {self.state.__name__} does not have."
            f" {suggestion(name, self._names)}"
        )

    def under(self, name: str) -> list[Field]:
        """The field of this full name, or the fields of this partition."""
        return [self.fields[name]] if name in self.fields else self.partitions.get(name, [])


def is_state(kind: object) -> bool:
    return isinstance(kind, type) and typing.get_origin(kind) is None and issubclass(kind, State)


def _fields(state: type[State], prefix: str) -> Iterator[Field]:
    for name, hint in typing.get_type_hints(state, include_extras=True).items():
        kind, *notes = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
        if is_state(kind):
            if notes:
                raise GraphError(f"`{prefix}{name}` is a partition. Put reducers and marks on its fields.")
            yield from _fields(kind, f"{prefix}{name}.")
            continue
        limits = [note for note in notes if isinstance(note, msgspec.Meta)]
        yield Field(
            name=prefix + name,
            type=Annotated[(kind, *limits)] if limits else kind,
            default=getattr(state, name, UNSET),
            reducer=next(filter(callable, notes), None),
            personal=Mark.PERSONAL in notes or _holds_personal(kind),
            kept=Mark.KEPT in notes,
            shareable=_is_shareable(types.type_info(kind)),
        )


def _holds_personal(kind: Any) -> bool:
    """Whether the mark sits inside the type, as in `Personal[str] | None`."""
    return any(each is Mark.PERSONAL or _holds_personal(each) for each in typing.get_args(kind))


def _is_shareable(kind: types.Type, depth: int = 0) -> bool:
    match kind:
        case types.ListType():
            inner = [kind.item_type]
        case types.DictType():
            inner = [kind.value_type]
        case types.UnionType():
            inner = list(kind.types)
        case types.TypedDictType():
            inner = [field.type for field in kind.fields]
        case _:
            objects = types.StructType | types.DataclassType | types.NamedTupleType | types.CustomType
            return not isinstance(kind, objects | types.CollectionType | types.TupleType)
    return depth < 10 and all(_is_shareable(each, depth + 1) for each in inner)
