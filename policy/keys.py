"""Making keys, and adding and revoking them in a policy file, whose comments and layout stay as they are."""

import codecs
import contextlib
import fcntl
import json
import os
import re
import secrets
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import yaml
from yaml import MappingNode, SequenceNode

from sluiceway.policy.identity import key_digest
from sluiceway.policy.model import Key, Policy
from sluiceway.policy.registry import PolicyFolder
from sluiceway.policy.salvage import keys_in_text, listed_keys, salvage
from sluiceway.policy.yaml_files import Document, suggestion
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.base import now

DIGEST_SHOWN = 12
TENANT_NAME = re.compile(r"[^\W_][\w.-]*")
_BREAK = re.compile(r"\r\n|[\r\n\x85\u2028\u2029]")  # what YAML counts lines by
NEW_POLICY = """\
tenant: {tenant}
keys:
  - {key}
"""
CAPTURE_DAYS = """\
capture_days: 30   # captured messages and snapshots are removed at this age, and nothing else is
"""
OPEN_RULES = """\
allow: {models: ["*"], agents: [], graphs: [], mcp: []}  # everything else is denied
# budget: {month: 500, day: 50, run: 0.25}               # US dollars
# limits: {requests_per_minute: 600}
# pii: {upstream: reversible}                            # allow, mask, reversible or block
"""


class ShownKey(msgspec.Struct, kw_only=True):
    """What a list says of a key."""

    tenant: str
    name: str
    digest: str
    agent: str | None
    for_users: bool
    approver: bool
    console: bool
    expires: datetime | None
    expired: bool


def shown(tenant: str, key: Key) -> ShownKey:
    return ShownKey(
        tenant=tenant,
        name=key.name,
        digest=key.sha256[:DIGEST_SHOWN].lower(),
        agent=key.agent,
        for_users=key.acts_for_users,
        approver=key.approver,
        console=key.console,
        expires=key.expires,
        expired=key.has_expired(now()),
    )


def new_key(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A key, and its entry for a policy."""
    key = "sw-" + secrets.token_urlsafe(32)
    digest = key_digest(key)
    # Runs and tokens go by a key's name, so a new key must never take that of a revoked one by chance.
    own = {"name": fields.get("name") or f"key-{digest[:8]}", "sha256": digest}
    return key, own | fields | own


def add_key(folder: Path, tenant: str, **fields: str | bool | None) -> tuple[str, Path]:
    """Returns the new key, which is stored nowhere, and the file that now holds its digest."""
    key, given = new_key(fields)
    entry = "{" + ", ".join(f"{field}: {_scalar(value)}" for field, value in given.items() if value) + "}"
    with _locked(folder):
        reader = PolicyFolder(folder)
        policies = reader.load()
        if tenant in policies.tenants() and (path := policies.of(tenant).path):
            text = _with_key(Document(path), entry)
        else:
            path = folder / f"{tenant}.yaml"
            if not TENANT_NAME.fullmatch(tenant) or tenant.endswith(".test") or path.exists():
                raise SluicewayError(
                    f"Cannot make a policy file for `{tenant}`. Use letters, digits, `-` and `_`."
                )
            defaults = [Document(each) for each in reader.stamps() if each.stem == "_defaults"]
            text = NEW_POLICY.format(tenant=_scalar(tenant), key=entry) + ("" if defaults else OPEN_RULES)
            text += "" if any(each.find("capture_days") for each in defaults) else CAPTURE_DAYS
        Document(path, text).convert(Policy)
        _save(path, text)
    return key, path


def key_files(folder: Path, tenant: str | None) -> list[tuple[str, Path]]:
    """Each tenant's file, or one tenant's. Broken ones count, since their keys may still be in force."""
    reader = PolicyFolder(folder)
    files = [(name, each.path) for name, each in reader.load().by_tenant.items() if each.path]
    files += [(salvage(path).tenant, path) for path in reader.problems]
    if tenant is not None and tenant not in dict(files):
        raise SluicewayError(f"There is no tenant `{tenant}`. {suggestion(tenant, dict(files))}")
    return sorted(each for each in files if tenant in (None, each[0]))


def revoke_keys(folder: Path, tenant: str, which: str) -> list[tuple[Key, Path]]:
    """Remove every key of that name, or the one whose digest starts so."""
    revoked, names = [], set()
    with _locked(folder):
        for _, path in key_files(folder, tenant):
            try:
                document = Document(path)
                listed = dict(listed_keys(document))
            except SluicewayError as error:
                revoked += [(key, path) for key in _revoke_in_text(path, which, error)]
                continue
            names |= {key.name for key in listed.values()}
            if chosen := {number: key for number, key in listed.items() if is_meant(key, which)}:
                _save(path, _without_keys(document, sorted(chosen, reverse=True)))
                revoked += [(key, path) for key in chosen.values()]
    if not revoked:
        raise SluicewayError(f"`{tenant}` has no key `{which}`. {suggestion(which, names)}")
    return revoked


def _revoke_in_text(path: Path, which: str, problem: SluicewayError) -> list[Key]:
    """A file that is not YAML keeps its last good policy in force, less the keys that it no longer lists."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except (OSError, UnicodeError):
        text = ""
    found = list(keys_in_text(path, text))
    chosen = [(key, place) for key, place in found if is_meant(key, which)]
    for _, place in reversed(chosen):
        text = text[: place.start] + re.sub(r"\A[ \t]*,", "", text[place.stop :])
    left = [key for key, _ in keys_in_text(path, text)]
    if not chosen or left != [key for key, _ in found if not is_meant(key, which)]:
        remedy = "Mend that, or delete its entry by hand, which works in a broken file too."
        raise SluicewayError(f"{problem} The key `{which}` could not be picked out of the file. {remedy}")
    _save(path, text)
    return [key for key, _ in chosen]


def is_meant(key: Key, which: str) -> bool:
    return key.name == which or (len(which) >= DIGEST_SHOWN and key.sha256.lower().startswith(which.lower()))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder itself is locked, since a file is replaced by each edit and may not exist yet."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise SluicewayError(f"Cannot read the policies in {folder}: {error.strerror}.") from error
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _save(path: Path, text: str) -> None:
    """In one step, so that neither a reader nor a crash meets half a file."""
    target = path.resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                with target.open("r+b") as old:  # which a read-only file refuses
                    file.write(codecs.BOM_UTF8 * old.read().startswith(codecs.BOM_UTF8))
                stat = target.stat()
                draft.chmod(stat.st_mode)
                with contextlib.suppress(PermissionError):  # only root can give a file away
                    os.chown(draft, -1, stat.st_gid)
                    os.chown(draft, stat.st_uid, -1)
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise SluicewayError(f"Cannot write {path}: {error.strerror}.") from error


def _scalar(value: str | bool) -> str:
    is_plain = (
        isinstance(value, str) and re.fullmatch(r"[^\W\d][\w-]{0,40}", value) and value.lower() != "null"
    )
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False)


def _with_key(document: Document, entry: str) -> str:
    text, root, keys = document.text, document.root, document.find("keys")
    newline = "\r\n" if "\r\n" in text else "\n"
    if keys and text.startswith("&", _line_start(text, keys.start_mark.line) + keys.start_mark.column):
        raise document.mistake(
            ("keys",), "no key can be added to an anchor. Write the list under `keys` itself."
        )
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
    at = _line_start(text, line) + column
    return text[:at] + addition + text[at:]


def _without_keys(document: Document, numbers: list[int]) -> str:
    """Takes the entries' places in the list, from the last."""
    text, expected = document.text, yaml.load(document.text, yaml.BaseLoader)
    with contextlib.suppress(SluicewayError, LookupError, ValueError):
        for number in numbers:
            text = _without_key(Document(document.path, text), number)
            del expected["keys"][number]
        left = yaml.load(Document(document.path, text).text, yaml.BaseLoader)
        if left | {"keys": left["keys"] or []} == expected:
            return text
    raise SluicewayError(
        f"Cannot take the key out of {document.path} without changing more. Delete its entry by hand."
    )


def _without_key(document: Document, number: int) -> str:
    text, keys = document.text, document.find("keys")
    assert isinstance(keys, SequenceNode)
    entry = keys.value[number]
    last = entry if entry.flow_style else entry.value[-1][1]  # a block's own end lies past the comments
    start, end = (_line_start(text, mark.line) + mark.column for mark in (entry.start_mark, last.end_mark))
    before, after = text[:start], text[end:]
    if not keys.flow_style:
        dash_line = len(_BREAK.findall(before, 0, before.rindex("-")))
        return text[: _line_start(text, dash_line)] + text[_line_start(text, last.end_mark.line + 1) :]
    if comma := re.match(r"\s*,[ \t]*", after):
        after = after[comma.end() :]
    else:
        before = re.sub(r",\s*\Z", "", before)
    if (indent := re.search(r"\r?\n[ \t]*\Z", before)) and after.startswith(("\n", "\r\n")):
        before = before[: indent.start()]  # it had lines to itself
    return before + after


def _line_start(text: str, line: int) -> int:
    """Past the last line, it is the end of the text."""
    starts = [0, *(each.end() for each in _BREAK.finditer(text))]
    return starts[line] if line < len(starts) else len(text)
