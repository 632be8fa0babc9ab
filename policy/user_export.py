"""Everything that is stored about one end user, as one JSON document.

It reads the tables that erasure deletes from, which are found by their columns, and those that hang on them.
A sealed column needs a line in `SEALED`. Without one the export fails, and so does a test of the schema.
"""

import base64
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from sluiceway.store.database import Row, Tx, within_bytes
from sluiceway.store.records.base import Json, Purge, now
from sluiceway.store.records.calls import Call
from sluiceway.store.records.content import unsealed
from sluiceway.store.records.kinds import KINDS
from sluiceway.store.schema import byte_columns, columns_of, dependants, primary_key, tables_with
from sluiceway.store.sealing import TenantKeys
from sluiceway.store.store import Store

PAGE_ROWS = 200
PAGE_BYTES = 4 << 20

Fields = dict[str, Any]

_encode = msgspec.json.Encoder(decimal_format="number").encode
_exact = msgspec.json.Decoder(float_hook=Decimal).decode


def _readable(value: Json) -> Json:
    """MessagePack may hold more of itself, JSON, text or plain bytes, and does not say which."""
    if isinstance(value, msgspec.msgpack.Ext):
        value = bytes(value.data)
    if isinstance(value, dict):
        return {str(_readable(key)): _readable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_readable(each) for each in value]
    if not isinstance(value, bytes):
        return value
    for decode in (msgspec.json.decode, bytes.decode, _packed):
        with contextlib.suppress(ValueError, RecursionError):
            return decode(value)
    return {"base64": base64.b64encode(value).decode()}


def _packed(plain: bytes) -> Json:
    return _readable(msgspec.msgpack.decode(plain))


def _journal(plain: bytes) -> Json:
    """A customer sees charges and not our cost, so money is shown only in the ledger."""
    version, entries = _exact(plain)
    for entry in entries:
        if entry.pop("usage", None) and isinstance(entry.get("value"), dict):
            entry["value"].pop("cost_usd", None)
    return [version, entries]


def _outcome(plain: bytes) -> Json:
    version, outcome = _exact(plain)
    outcome.pop("totals", None)
    return [version, outcome]


class Sealed(NamedTuple):
    binding: Callable[[Fields], tuple[str | int, ...]] | None
    """What its owner gives `seal`. None where the bytes are not sealed."""
    decode: Callable[[bytes], Json] = msgspec.Raw


def _bound(
    purpose: str, *columns: str, then: Sequence[str] = ()
) -> Callable[[Fields], tuple[str | int, ...]]:
    return lambda row: (purpose, *(row[each] for each in columns), *then)


SEALED = {
    "end_users.name": Sealed(_bound("end_users", "user_id"), bytes.decode),
    "graph_approvals.request": Sealed(_bound("graph_approvals", "id")),
    "graph_approvals.answer": Sealed(_bound("graph_approvals", "id", then=["answer"])),
    "graph_journal.entries": Sealed(_bound("graph_journal", "run", "seq"), _journal),
    "graph_messages.message": Sealed(_bound("graph_messages", "id")),
    "graph_runs.start": Sealed(_bound("graph_runs", "id", then=["start"])),
    "graph_runs.outcome": Sealed(_bound("graph_runs", "id", then=["outcome"]), _outcome),
    "graph_runs.photos": Sealed(_bound("graph_runs", "id", then=["photos"])),
    "held_calls.sealed": Sealed(_bound("held_calls", "id")),
    "held_replies.sealed": Sealed(_bound("held_replies", "request"), _packed),
    "issued_calls.expectation": Sealed(None, _packed),
    "issued_calls.sealed": Sealed(_bound("run_evidence", "scope"), _packed),
    "langgraph_checkpoints.body": Sealed(
        lambda row: ("langgraph", row["thread"], row["subgraph"], row["id"]), _packed
    ),
    "langgraph_roots.name": Sealed(_bound("langgraph_roots", "tenant", "user_id", "digest"), bytes.decode),
    "langgraph_threads.trail": Sealed(lambda row: ("langgraph", "trail", row["thread"]), _packed),
    "langgraph_values.body": Sealed(_bound("langgraph", "thread", "version"), _packed),
    "langgraph_writes.body": Sealed(_bound("langgraph", "thread", "checkpoint", "slot"), _packed),
    "owners.detail": Sealed(_bound("owners", "digest")),
    "root_requests.sealed": Sealed(_bound("root_requests", "subject"), _packed),
    "run_evidence.sealed": Sealed(_bound("run_evidence", "digest"), _packed),
    "state.name": Sealed(_bound("state key", "tenant", "namespace", "user_id", "digest"), bytes.decode),
    "state.value": Sealed(_bound("state", "tenant", "namespace", "user_id", "digest")),
    "thread_names.name": Sealed(_bound("thread_names", "thread"), bytes.decode),
    "unmasked.sealed": Sealed(_bound("unmasked", "user_id"), _packed),
    "vault.sealed": Sealed(_bound("vault", "place", "owner", "digest"), _readable),
}

LEFT_OUT = {
    "user_keys": "It opens the other rows, and says nothing of the person.",
    "erasures": "Ids of people who can no longer be named.",
    "spend": "Sums of the ledger, which is exported.",
    "open_calls": "Calls in flight, each of which ends in the ledger.",
    **dict.fromkeys(
        ("alerts", "api_tenants", "mcp_tools", "policy_versions", "state_totals", "tenant_keys", "traffic"),
        "A tenant's own settings and totals.",
    ),
    **dict.fromkeys(
        ("audit_head", "ended_tokens", "installation", "metrics_position", "processes"),
        "The gateway's own bookkeeping.",
    ),
    **dict.fromkeys(
        ("broadcasts", "failed_sign_ins", "ended_sessions", "locks"),
        "Short-lived notes, which name no end user.",
    ),
    **dict.fromkeys(("graph_changes", "graph_scores"), "Graphs' versions, and their scores."),
}
"""Every other table, with the reason why an export does without it."""


class Section(NamedTuple):
    name: str
    table: str
    where: str
    """Takes the tenant and the end user's id."""


def sections() -> Iterator[Section]:
    """Records come last, so that a message that is masked meanwhile is found in one place or both."""
    theirs = "tenant = ? AND user_id = ?"
    for table in sorted(tables_with("tenant", "user_id") - LEFT_OUT.keys() - {"records"}):
        yield Section(table, table, theirs)
        key = ", ".join(primary_key(table))
        for each in sorted(dependants(table) - tables_with("user_id")):
            yield Section(each, each, f"({key}) IN (SELECT {key} FROM {table} WHERE {theirs})")
    for kind in KINDS:
        if kind is not Purge:
            indexed = "" if kind is Call else " AND kind <> 'ledger'"
            yield Section(kind.table, "records", f"kind = '{kind.table}'{indexed} AND {theirs}")


async def export_user(store: Store, tenant: str, name: str, user_id: str) -> AsyncIterator[bytes]:
    """In pieces, so that neither memory nor a transaction has to hold it all."""
    keys = await store.keyring.of(tenant)
    head = _encode({"tenant": tenant, "user": name, "user_id": user_id, "exported_at": now()})
    yield head[:-1] + b',"data":{'
    for number, section in enumerate(sections()):
        yield b"," * bool(number) + b'"%b":[' % section.name.encode()
        found, at, comma = await store.db.scan(functools.partial(_find, section, tenant, user_id)), 0, b""
        while page := within_bytes(found[at : at + PAGE_ROWS], PAGE_BYTES):
            at += len(page)
            if rows := await store.db.scan(functools.partial(_read, section, keys, user_id, page)):
                yield comma + rows
                comma = b","
        yield b"]"
    await store.keyring.of(tenant, user_id)  # an erasure meanwhile must not pass for a whole export
    yield b"}}"


def _find(section: Section, tenant: str, user_id: str, tx: Tx) -> list[Row]:
    """Each row's key, and then its size."""
    key = ", ".join(primary_key(section.table))
    size = " + ".join(["0", *(f"coalesce(length({each}), 0)" for each in byte_columns(section.table))])
    return tx.all(
        f"SELECT {key}, {size} FROM {section.table} WHERE {section.where} ORDER BY {key}", tenant, user_id
    )


def _read(section: Section, keys: TenantKeys, user_id: str, page: Sequence[Row], tx: Tx) -> bytes:
    table, columns = section.table, columns_of(section.table)
    one_row = " AND ".join(f"{each} = ?" for each in primary_key(table))
    # A row may have changed hands since it was found. A record never does, and is read faster by its key.
    still_theirs, whose = ("true", ()) if table == "records" else (section.where, (keys.tenant, user_id))
    rows = tx.all(
        f"SELECT {', '.join(columns)} FROM {table} WHERE ({' OR '.join([one_row] * len(page))})"
        f" AND {still_theirs} ORDER BY {', '.join(primary_key(table))}",
        *chain(*(row[:-1] for row in page), whose),
    )
    own, show = keys.for_user(tx, user_id), _record if table == "records" else functools.partial(_row, table)
    return b",".join(_encode(show(own, dict(zip(columns, row, strict=True)))) for row in rows)


def _row(table: str, keys: TenantKeys, row: Fields) -> Fields:
    shown = {name: value for name, value in row.items() if name not in ("tenant", "user_id")}
    for name, value in shown.items():
        if isinstance(value, bytes):
            binding, decode = SEALED[f"{table}.{name}"]
            shown[name] = decode(keys.unseal(value, *binding(row)) if binding else value)
        elif isinstance(value, float) and name.rpartition("_")[2] in ("at", "until"):
            shown[name] = datetime.fromtimestamp(value, UTC)
    return shown


def _record(keys: TenantKeys, row: Fields) -> Fields:
    shown: Fields = msgspec.json.decode(row["body"]) | {"recorded_at": datetime.fromtimestamp(row["at"], UTC)}
    if row["sealed"]:
        text = unsealed(keys, row["body"], row["sealed"])
        shown |= {"body": _readable(text.body.encode()), "masked_values": text.found}
    hidden = {"tenant", "user_id"}
    if row["kind"] == "audit":  # `key` may be the approver or the admin who acted
        hidden |= {"key", "mac", *["subject"] * (shown["action"] == "hold_exceeded")}
    if shown.get("currency"):
        hidden |= {"cost_usd", "cache_savings_usd", "cache_discount"}
    return {name: value for name, value in shown.items() if name not in hidden}
