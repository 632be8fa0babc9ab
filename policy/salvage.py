"""What a broken policy file still says for certain: whose it is, and which keys it lists."""

import contextlib
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from yaml import SequenceNode

from sluiceway.policy.model import Key
from sluiceway.policy.yaml_files import Document
from sluiceway.store.errors import SluicewayError

_COMMENT = re.compile(r"(?<!\S)#.*")
_TENANT = re.compile(r"""(?:^|[{,])[ \t]*["']?tenant["']?[ \t]*:[ \t]*("[^"\n]*"|[^,\n]+)""", re.MULTILINE)
_FIELDS = "|".join(Key.__struct_fields__)
_ENTRY = re.compile(
    # An item of a list takes in any line that starts with a key's field, however it is indented.
    rf"^(?P<indent> *)- .*(?:\n(?:(?P=indent) +\S.*|[ \t]*(?:{_FIELDS})\b.*|[ \t]*$))*"
    r"|\{(?:\$\{[^{}]*\}|[^{}])*+\}",
    re.MULTILINE,
)


class Salvage(NamedTuple):
    tenant: str
    """Or else the file's name."""
    keys: list[Key]
    """The entries that are valid by themselves."""


def salvage(path: Path) -> Salvage:
    try:
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError:
        return Salvage(path.stem, [])
    plain, tenant = _COMMENT.sub("", text), path.stem
    if stated := _TENANT.search(plain):
        with contextlib.suppress(SluicewayError):
            tenant = Document(path, stated[1]).convert(str)
    try:
        return Salvage(tenant, [key for _, key in listed_keys(Document(path, text))])
    except (SluicewayError, RecursionError):
        return Salvage(tenant, [key for key, _ in keys_in_text(path, text)])


def listed_keys(document: Document) -> Iterator[tuple[int, Key]]:
    """Each valid entry, with its place in the list."""
    keys = document.find("keys")
    for number, node in enumerate(keys.value if isinstance(keys, SequenceNode) else ()):
        with contextlib.suppress(SluicewayError):
            yield number, document.part(node).convert(Key)


def keys_in_text(path: Path, text: str) -> Iterator[tuple[Key, slice]]:
    """Where the whole is not YAML, whatever looks like an entry is read alone. Each comes with its place."""
    plain = _COMMENT.sub(lambda comment: " " * len(comment[0]), text.replace("\r\n", " \n"))
    for entry in _ENTRY.finditer(plain):
        with contextlib.suppress(SluicewayError):
            item = f"- {entry[0]}" if entry["indent"] is None else textwrap.dedent(entry[0])
            place = slice(entry.start(), entry.start() + len(entry[0].rstrip()))
            yield from ((key, place) for key in Document(path, item).convert(list[Key]))
