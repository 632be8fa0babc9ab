"""Adding a key to a tenant's policy file, leaving its comments and layout as they are."""

import json
import re
import secrets
from pathlib import Path

from yaml import MappingNode, SequenceNode

from sluiceway.policy.identity import key_digest
from sluiceway.policy.model import Policy
from sluiceway.policy.registry import PolicyFolder
from sluiceway.policy.yaml_files import Document
from sluiceway.store.errors import SluicewayError

NEW_POLICY = """\
tenant: {tenant}
keys:
  - {key}
"""
OPEN_RULES = """\
allow: {models: ["*"], agents: [], graphs: []}   # everything else is denied
# budget: {month: 500, day: 50, run: 0.25}       # US dollars
# limits: {requests_per_minute: 600}
# pii: {upstream: reversible}                    # allow, mask, reversible or block
"""


def add_key(folder: Path, tenant: str, **fields: str | bool | None) -> tuple[str, Path]:
    """Returns the new key, which is stored nowhere, and the file that now holds its digest."""
    key = "sw-" + secrets.token_urlsafe(32)
    reader = PolicyFolder(folder)
    existing = reader.load().by_tenant.get(tenant)
    taken = {each.name for each in existing.policy.keys} if existing else set()
    name = fields.pop("name", None) or next(
        f"key-{n}" for n in range(1, len(taken) + 2) if f"key-{n}" not in taken
    )
    given = {
        "name": name,
        "sha256": key_digest(key),
        **{key: value for key, value in fields.items() if value},
    }
    entry = "{" + ", ".join(f"{field}: {_scalar(value)}" for field, value in given.items()) + "}"
    if existing and existing.path:
        path, text = existing.path, _with_key(Document(existing.path), entry)
    else:
        path = folder / f"{tenant}.yaml"
        if not re.fullmatch(r"[^\W_][\w.-]*", tenant) or tenant.endswith(".test") or path.exists():
            raise SluicewayError(
                f"Cannot make a policy file for `{tenant}`. Use letters, digits, `-` and `_`."
            )
        inherits_rules = any(each.stem == "_defaults" for each in reader.stamps())
        text = NEW_POLICY.format(tenant=_scalar(tenant), key=entry) + ("" if inherits_rules else OPEN_RULES)
    Document(path, text).convert(Policy)
    try:
        path.write_bytes(text.encode())
    except OSError as error:
        raise SluicewayError(f"Cannot write {path}: {error.strerror}.") from error
    return key, path


def _scalar(value: str | bool) -> str:
    is_plain = (
        isinstance(value, str) and re.fullmatch(r"[^\W\d][\w-]{0,40}", value) and value.lower() != "null"
    )
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False)


def _with_key(document: Document, entry: str) -> str:
    text, root, keys = document.text, document.root, document.find("keys")
    newline = "\r\n" if "\r\n" in text else "\n"
    if keys is None and isinstance(root, MappingNode) and not root.flow_style:
        keys, addition = root, f"keys:{newline}{' ' * root.start_mark.column}  - {entry}"
    elif keys is None:
        return _inserted(text, root.start_mark.line, root.start_mark.column + 1, f'"keys": [{entry}], ')
    elif not isinstance(keys, SequenceNode):
        return _inserted(text, keys.start_mark.line, keys.start_mark.column, f" [{entry}]")
    elif keys.flow_style:
        return _inserted(
            text, keys.start_mark.line, keys.start_mark.column + 1, entry + ", " * bool(keys.value)
        )
    else:
        addition = f"- {entry}"
    mark = keys.start_mark
    return _inserted(text, mark.line, mark.column, addition + newline + " " * mark.column)


def _inserted(text: str, line: int, column: int, addition: str) -> str:
    lines = text.split("\n")
    lines[line] = lines[line][:column] + addition + lines[line][column:]
    return "\n".join(lines)
