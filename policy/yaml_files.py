"""YAML files read into typed values, with errors that give the file, the line and the likely spelling.

The expected type decides what a scalar means, not YAML's guesses: `tenant: no` is text, `"500"` is
a number where one is wanted, and `0.15` becomes a Decimal without ever being a float.
"""

import copy
import difflib
import functools
import io
import os
import re
from collections.abc import Callable, Iterable
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar, get_origin

import msgspec
import yaml
from msgspec import inspect as types
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from sluiceway.store.errors import SluicewayError
from sluiceway.store.user_files import read_text

T = TypeVar("T")
KeyPath = tuple[str | int, ...]

NO_LINE = -1

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_RUN_ON_SECRET = re.compile(r"((?:key|token|secret|database)[:：=]).+", re.IGNORECASE)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WANTED: dict[type[types.Type], tuple[type, str]] = {
    types.IntType: (int, "a whole number, such as 600"),
    types.FloatType: (float, "a number, such as 2.5"),
    types.DecimalType: (Decimal, "a number, such as 0.25, with no currency sign or comma"),
}

_type_info = functools.cache(types.type_info)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the likely spelling, or else the choices."""
    choices = sorted(known)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean `{close[0]}`?"
    return f"Choose from: {', '.join(choices[:40])}." if choices else "None is defined."


class Document:
    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path = path
        self.text = read_text(path) if text is None else text
        stream = io.StringIO(self.text)
        stream.name = str(path)
        try:
            root = yaml.compose(stream, _Loader)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            line = mark.line if mark else 0
            raise SluicewayError(
                f"{path}:{line + 1}: not valid YAML: {error.problem}.{self._hint(line)}"
            ) from None
        except yaml.YAMLError as error:
            raise SluicewayError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from None
        if root is None:
            raise SluicewayError(f"{path}:1: the file is empty.")
        self.root: Node = root

    def require_format(self, known: int) -> None:
        """Call it first, since a newer format may have keys that are unknown here."""
        stated = self.find("format")
        if isinstance(stated, ScalarNode) and stated.value.strip() != str(known):
            problem = f"expected {known}, not `{stated.value}`. A later format needs a newer Sluiceway."
            raise self.mistake(("format",), problem)

    def extend(self, base: "Document") -> None:
        """Fill in from `base` what this file leaves out. Mappings merge; lists and scalars do not."""
        self.root = _merged(base.root, self.root)

    def part(self, node: Node) -> "Document":
        """One node, to be converted whatever mistakes the rest of the file has."""
        part = copy.copy(self)
        part.root = node
        return part

    def convert(self, kind: type[T], needed: Callable[[KeyPath], bool] = lambda _: True) -> T:
        """An unset `${NAME}` is an error wherever `needed` says so, and is left as it is elsewhere."""
        try:
            result: T = _convert(self.root, _type_info(kind), (), needed)  # type: ignore[arg-type]
        except RecursionError:
            raise SluicewayError(f"{self.path}: an anchor refers to itself.") from None
        return result

    def prune(self, kind: type, needed: Callable[[KeyPath], bool] = lambda _: True) -> dict[KeyPath, str]:
        """Leave out each key, or each entry of a section of names, that has a mistake, and return those."""
        fields = {each.name: each for each in msgspec.structs.fields(kind)}
        if not isinstance(root := self.root, MappingNode):
            return {}
        entries, mistakes = _entries(root), dict[KeyPath, str]()
        required = {name: each for name, each in entries.items() if name in fields and fields[name].required}

        def is_sound(at: KeyPath, key: Node, value: Node) -> bool:
            try:
                self.part(_with(root, (required | {str(at[0]): (key, value)}).values())).convert(kind, needed)
            except SluicewayError as error:
                mistakes[at] = str(error)
            return at not in mistakes

        kept: list[tuple[Node, Node]] = []
        for name, (key, value) in entries.items():
            if name in fields and get_origin(fields[name].type) is dict and isinstance(value, MappingNode):
                named = _entries(value).items()
                sound = [each for own, each in named if is_sound((name, own), key, _with(value, [each]))]
                kept.append((key, _with(value, sound)))
            elif is_sound((name,), key, value) or name in required:
                kept.append((key, value))
        self.root = _with(root, kept)
        return mistakes

    def names(self, section: str) -> list[str]:
        return list(_entries(node)) if isinstance(node := self.find(section), MappingNode) else []

    def find(self, *path: str | int) -> Node | None:
        node: Node | None = self.root
        for step in path:
            if isinstance(node, MappingNode) and (entry := _entries(node).get(str(step))):
                node = entry[1]
            elif isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
            else:
                return None
        return node

    def mistake(self, path: KeyPath, problem: str) -> SluicewayError:
        """An error placed at `path`, or as near to it as the file goes."""
        nearest = next(node for size in range(len(path), -1, -1) if (node := self.find(*path[:size])))
        return _mistake(nearest, path, problem)

    def _hint(self, line: int) -> str:
        text = "".join(self.text.split("\n")[line : line + 1])
        if "\t" in text:
            return " Indent with spaces, not tabs."
        if ":\u00a0" in self.text:  # the error shows only at the next line
            return " Replace the non-breaking space after a `:` with a plain one."
        if text.startswith("```"):
            return " Remove the ``` lines that were copied with it."
        if "：" in text or "，" in text:
            return " Use ASCII `:` and `,`, not full-width ones."
        return (
            " Put quotes around values that hold `*`, `${...}` or `: `."
            if re.search(r"\*|\$\{", text)
            else ""
        )


def place(node: Node) -> str:
    mark = node.start_mark
    return mark.name if mark.line == NO_LINE else f"{mark.name}:{mark.line + 1}"


def as_written(schema: Any) -> Any:
    """In JSON, msgspec writes a Decimal as a string. People write it as a number."""
    if isinstance(schema, list):
        return [as_written(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("format") == "decimal":
        return {key: value for key, value in schema.items() if key != "format"} | {
            "type": ["number", "string"]
        }
    return {key: as_written(value) for key, value in schema.items()}


def _mistake(node: Node, path: KeyPath, problem: str) -> SluicewayError:
    key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    return SluicewayError(f"{place(node)}: {key}: {problem}" if key else f"{place(node)}: {problem}")


def _entries(node: MappingNode) -> dict[str, tuple[Node, Node]]:
    inherited: dict[str, tuple[Node, Node]] = {}
    own: dict[str, tuple[Node, Node]] = {}
    for key, value in node.value:
        if not isinstance(key, ScalarNode):
            raise _mistake(
                key, (), "a key must be plain text. Put quotes around values that hold `{` or `[`."
            )
        if key.tag.endswith(":merge"):
            for base in value.value if isinstance(value, SequenceNode) else [value]:
                if not isinstance(base, MappingNode):
                    raise _mistake(key, (), "`<<` needs a mapping.")
                inherited = _entries(base) | inherited
        elif key.value in own:
            raise _mistake(key, (), f"`{key.value}` is given twice.")
        else:
            own[key.value] = key, value
    return inherited | own


def _merged(base: Node, over: Node) -> Node:
    if isinstance(base, MappingNode) and _is_null(over):  # a heading whose lines are commented out
        return base
    if not (isinstance(base, MappingNode) and isinstance(over, MappingNode)):
        return over
    entries = _entries(base)
    for name, (key, value) in _entries(over).items():
        entries[name] = key, _merged(entries[name][1], value) if name in entries else value
    return _with(over, entries.values())


def _with(node: MappingNode, entries: Iterable[tuple[Node, Node]]) -> MappingNode:
    return MappingNode(node.tag, list(entries), node.start_mark, node.end_mark)


def _is_null(node: Node) -> bool:
    return node.tag.endswith(":null")


def _convert(node: Node, wanted: types.Type, path: KeyPath, needed: Callable[[KeyPath], bool]) -> Any:
    match wanted:
        case types.Metadata():
            return _convert(node, wanted.type, path, needed)
        case types.UnionType():
            options = [option for option in wanted.types if not isinstance(option, types.NoneType)]
            # An empty `tools:` must not quietly mean "any", nor an empty `day:` "no cap".
            if _is_null(node) and not node.value and _is_money(options[0]):
                raise _mistake(node, path, "the amount is missing. Write a number, or `null` for none.")
            if _is_null(node) and wanted.includes_none and _node_kind(options[0]) is not SequenceNode:
                return None
            if any(node.value in each.values for each in options if isinstance(each, types.LiteralType)):
                return node.value
            fitting = (option for option in options if isinstance(node, _node_kind(option)))
            return _convert(node, next(fitting, options[0]), path, needed)
        case types.AnyType():
            return _Loader("").construct_document(node)
    if not isinstance(node, _node_kind(wanted)) or _is_null(node):
        shapes: dict[type[Node], str] = {
            MappingNode: "`key: value` pairs",
            SequenceNode: "a list, such as [a, b]",
        }
        raise _mistake(node, path, f"expected {shapes.get(_node_kind(wanted), 'a single value')}.")
    match wanted:
        case types.StructType():
            assert isinstance(node, MappingNode)
            return _struct(node, wanted, path, needed)
        case types.DictType():
            assert isinstance(node, MappingNode)
            return {
                name: _convert(value, wanted.value_type, (*path, name), needed)
                for name, (_, value) in _entries(node).items()
            }
        case types.ListType() | types.VarTupleType():
            items = [
                _convert(each, wanted.item_type, (*path, n), needed) for n, each in enumerate(node.value)
            ]
            return items if isinstance(wanted, types.ListType) else tuple(items)
    try:
        return _scalar(expand(node.value, needed(path)), wanted)
    except ValueError as error:
        raise _mistake(node, path, str(error)) from None


def _is_money(wanted: types.Type) -> bool:
    return _is_money(wanted.type) if isinstance(wanted, types.Metadata) else type(wanted) is types.DecimalType


def _node_kind(wanted: types.Type) -> type[Node]:
    if isinstance(wanted, types.Metadata):
        return _node_kind(wanted.type)
    if isinstance(wanted, types.StructType | types.DictType):
        return MappingNode
    return SequenceNode if isinstance(wanted, types.CollectionType) else ScalarNode


def _struct(
    node: MappingNode, wanted: types.StructType, path: KeyPath, needed: Callable[[KeyPath], bool]
) -> Any:
    fields = {field.encode_name: field for field in wanted.fields}
    values = {}
    for name, (key, value) in _entries(node).items():
        if not path and name.startswith("x-"):  # a place for anchors, as in Docker Compose
            continue
        if name not in fields:
            shown = _RUN_ON_SECRET.sub(r"\1…", name)
            hint = getattr(wanted.cls, "key_hints", {}).get(name) or _key_hint(name, fields)
            raise _mistake(key, path, f"unknown key `{shown}`. {hint}")
        field = fields[name]
        heading_alone = _is_null(value) and not field.required and _node_kind(field.type) is not ScalarNode
        if not heading_alone:
            values[field.name] = _convert(value, field.type, (*path, name), needed)
    for name, field in fields.items():
        if field.required and field.name not in values:
            raise _mistake(node, path, f"`{name}` is missing.")
    try:
        return wanted.cls(**values)
    except ValueError as error:
        raise _mistake(node, path, str(error)) from None


def _key_hint(name: str, known: Iterable[str]) -> str:
    """Between braces, YAML takes a value that is mistyped in these ways for a key."""
    if name.isdecimal():
        return "Write numbers with no comma."
    return (
        "Put an ASCII `:` and a space after a key." if re.search("[:：]", name) else suggestion(name, known)
    )


def expand(text: str, needed: bool) -> str:
    def value(match: re.Match[str]) -> str:
        found = os.environ.get(match[1]) or match[2]
        if found is None and needed:
            raise ValueError(f"the environment variable {match[1]} is not set.")
        return match[0] if found is None else found

    return VARIABLE.sub(value, text) if "${" in text else text


def _scalar(text: str, wanted: types.Type) -> Any:
    match wanted:
        case types.StrType():
            return text
        case types.BoolType():
            if text.strip().lower() not in _BOOLEANS:
                raise ValueError(f"expected true or false, not `{text}`.")
            return _BOOLEANS[text.strip().lower()]
        case types.LiteralType():
            if text not in wanted.values:
                raise ValueError(f"`{text}` is not a choice. {suggestion(text, map(str, wanted.values))}")
            return text
        case types.DateTimeType():
            stamp = text.strip() + ("T00:00:00" if len(text.strip()) == len("2027-01-31") else "")
            try:
                return msgspec.convert(stamp, datetime)
            except msgspec.ValidationError:
                raise ValueError(f"expected a date such as 2027-01-31, not `{text}`.") from None
    number_type, description = _WANTED[type(wanted)]
    try:
        number = Decimal(text)
        if number < 0:
            raise ValueError(f"expected a number that is not negative, not `{text}`.")
        if number < 10**100 and (number_type is not int or number == int(number)):
            return number_type(number)
    except ArithmeticError:
        pass
    raise ValueError(f"expected {description}, not `{text}`.")
