"""Identifying callers and enforcing their policy. Every refusal by a rule is audited here."""

import os
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

import msgspec
from cachetools import TTLCache

from sluiceway.policy.decisions import STATE_KINDS, USES, Kind, decide
from sluiceway.policy.end_users import find_or_add_user, find_user, shortened
from sluiceway.policy.floods import REMEMBERED_NAMES, Buckets, DenialLog
from sluiceway.policy.identity import Caller, Tags, key_digest
from sluiceway.policy.model import LONGEST_NAME, Key, Policy
from sluiceway.policy.registry import Policies
from sluiceway.policy.tokens import TOKEN_PREFIX, issue_token, read_token
from sluiceway.redaction.redactor import Redactor
from sluiceway.redaction.scope import Scope
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import Json, new_id, now
from sluiceway.store.sealing import GATEWAY
from sluiceway.store.store import Store

NOT_FOR_USERS = (
    "The key `{}` acts for no end user, so it cannot name one in x-sluiceway-user."
    " Give it `for_users: true` in the policy, or call with the run token that the agent was sent."
)

FreeUse = Literal["new_users_per_minute", "state_requests_per_minute", "upload_bytes_per_day"]
_FREE_USES: dict[FreeUse, tuple[str, int]] = {
    "new_users_per_minute": ("new end users a minute", 60),
    "state_requests_per_minute": ("state requests a minute", 60),
    "upload_bytes_per_day": ("bytes of files a day", 86_400),
}

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")


class Authority:
    def __init__(self, store: Store, redactor: Redactor, policies: Policies) -> None:
        self.policies = policies
        self.token_has_ended: Callable[[Caller], Awaitable[bool]] | None = None
        """Set by whoever issues tokens for tasks, so that a token does not long outlive its task."""
        self.catch_up: Callable[[], Awaitable[None]] | None = None
        """Brings `policies` up to date with the admin API's changes, wherever they were made."""
        self.take_shared: Callable[[str, str, int, int, int], Awaitable[float]] | None = None
        """Set among workers and replicas, so that `count` counts for them all."""
        self.tool_prefixes: tuple[str, ...] = ()
        """Those of the config's MCP servers."""
        self._store = store
        self._redactor = redactor
        self.denials = DenialLog(store)
        self._buckets = Buckets()
        self._connections: TTLCache[object, bool] = TTLCache(REMEMBERED_NAMES, 3600)

    async def identify(self, credential: str | None, tags: Tags) -> Caller:
        """The tenant comes from the credential alone: a key, or a run token."""
        if not credential:
            raise Refusal(401, "invalid_api_key", "No key was sent. Use `Authorization: Bearer KEY`.")
        if credential.startswith(TOKEN_PREFIX):
            return await self._token_holder(credential, tags)
        known = self.policies.by_digest.get(key_digest(credential))
        await self.refresh(known[0].tenant if known else None)
        policy, key = self.key(credential)
        agents = (key.agent,) if key.agent else ()
        return await self.admit(
            policy.tenant,
            tags,
            key=key.name,
            agents=agents,
            approver=key.approver,
            for_users=key.acts_for_users,
        )

    async def refresh(self, tenant: str | None) -> None:
        """Call it before deciding by a policy. A file's tenant needs no look at the database."""
        loaded = self.policies.by_tenant.get(tenant or "")
        if self.catch_up and not (loaded and loaded.path):
            await self.catch_up()

    def key(self, credential: str) -> tuple[Policy, Key]:
        found = self.policies.by_digest.get(digest := key_digest(credential))
        if found is None:
            raise _closed() if digest in self.policies.closed_keys else _unknown_key()
        if found[1].expires and found[1].has_expired(now()):
            raise Refusal(401, "invalid_api_key", "This key has expired.")
        return found

    async def admit(
        self,
        tenant: str,
        tags: Tags,
        *,
        key: str | None = None,
        agents: tuple[str, ...] = (),
        approver: bool = False,
        for_users: bool = True,
    ) -> Caller:
        """A caller whose tenant is already established: by a key, or by running in the same process."""
        if key is None:
            await self.refresh(tenant)
        run = await self._tag(tenant, "run", tags.run)
        trace = _TRACEPARENT.match(tags.traceparent or "")
        _check_length("user", tags.user)
        caller = Caller(
            tenant=tenant,
            key=key,
            approver=approver,
            for_users=for_users,
            agents=agents,
            agent=agents[-1] if agents else await self._tag(tenant, "agent", tags.agent),
            route=await self._tag(tenant, "route", tags.route),
            run_id=run or (trace[1] if trace else new_id("run")),
            run_named=bool(run or trace),
            trace_id=trace[1] if trace else os.urandom(16).hex(),
            span_id=trace[2] if trace else None,
            sampled=bool(int(trace[3], 16) & 1) if trace else True,
            tracestate=tags.tracestate if trace else None,
        )
        if tags.user and not for_users:
            refusal = Refusal(403, "permission_denied", NOT_FOR_USERS.format(key), rule="keys.for_users")
            await self.refuse(caller, refusal, observable=False)
        return await self._for_user(caller, tags.user) if tags.user else caller

    async def with_body_user(self, caller: Caller, name: str | None) -> Caller:
        """A header and a token both outrank the body, and a key that is not for users ignores it."""
        if name is None or not caller.speaks_for_all:
            return caller
        return await self._for_user(msgspec.structs.replace(caller, user_in_body=True), name)

    async def token_for(self, caller: Caller, seconds: float) -> str:
        return issue_token(await self._store.keyring.of(GATEWAY), caller, seconds)

    def policy(self, tenant: str) -> Policy:
        if loaded := self.policies.by_tenant.get(tenant):
            return loaded.policy
        if tenant in self.policies.closed:
            raise _closed()
        raise Refusal(401, "unknown_tenant", f"The tenant `{tenant}` has no policy.")

    def allows(self, caller: Caller, kind: Kind, name: str) -> bool:
        """Whether `require` would let it pass. Nothing is audited."""
        policy = self.policy(caller.tenant)
        return decide(policy, caller.agents, kind, name).allowed or _is_observed(policy, kind)

    async def require(self, caller: Caller, kind: Kind, name: str) -> None:
        await self.refresh(caller.tenant)  # a run may have begun long ago
        policy = self.policy(caller.tenant)
        decision = decide(policy, caller.agents, kind, name)
        if not (decision.allowed or (kind == "tools" and name in caller.own_functions)):
            label = await self.label(caller.tenant, name)
            message = f"The policy does not let this caller {USES[kind]} `{label}` (rule {decision.rule})."
            refusal = Refusal(403, "permission_denied", message, rule=decision.rule)
            await self.refuse(caller, refusal, f"{kind}:{label}", observable=_is_observed(policy, kind))

    async def require_connection(self, caller: Caller, kind: Kind, name: str) -> None:
        """For a protocol's housekeeping, which is audited only once an hour while the policy observes."""
        rule = decide(self.policy(caller.tenant), caller.agents, kind, name)
        who = caller.tenant, caller.key, caller.agents, name, rule.rule
        if not rule.allowed and (who not in self._connections or not self.allows(caller, kind, name)):
            await self.require(caller, kind, name)
            self._connections[who] = True

    async def require_all(self, caller: Caller, permissions: Iterable[tuple[Kind, str]]) -> None:
        """An agent offers dozens of tools on each turn, and most policies allow any."""
        await self.refresh(caller.tenant)
        has_any_tool = decide(self.policy(caller.tenant), caller.agents, "tools", "*").allowed
        for kind, name in dict.fromkeys(permissions):
            if not (has_any_tool and kind == "tools"):
                await self.require(caller, kind, name)

    async def refuse(
        self, caller: Caller, refusal: Refusal, subject: str | None = None, *, observable: bool = True
    ) -> None:
        """Audit a refusal and raise it, unless it is `observable` and the policy only observes."""
        observed = observable and self.policy(caller.tenant).mode == "observe"
        entry = self.entry(
            caller, "would_deny" if observed else "denied", subject or refusal.code, refusal.rule
        )
        await self.denials.write(entry, can_be_retried=refusal.retry_after is not None)
        if not observed:
            raise refusal

    async def count(self, caller: Caller, limit: FreeUse, amount: int = 1) -> None:
        """Count what no budget bounds, or refuse it, even in `observe` mode. Below 0, it is a refund."""
        most, rule = getattr(self.policy(caller.tenant).limits, limit), f"limits.{limit}"
        what, seconds = _FREE_USES[limit]
        if self.take_shared:
            wait = await self.take_shared(caller.tenant, limit, amount, most, seconds)
        else:
            wait = self._buckets.take((caller.tenant, limit), amount, most, seconds)
        if wait:
            message = f"This request exceeds the limit of {most} {what} (rule {rule})."
            retry_after = wait if amount <= most else None
            refusal = Refusal(429, "rate_limit_exceeded", message, rule=rule, retry_after=retry_after)
            await self.refuse(caller, refusal, observable=False)

    def entry(self, caller: Caller, action: str, subject: str, rule: str | None = None) -> Audit:
        """An audit entry for `write_audit` or `chain`. The subject must hold no content."""
        loaded = self.policies.by_tenant.get(caller.tenant)
        return Audit(
            tenant=caller.tenant,
            user_id=caller.user_id,
            action=action,
            subject=subject,
            rule=rule,
            policy_version=loaded.version if loaded else None,
            key=caller.key,
            agent=caller.agent,
            run_id=caller.run_id,
            happened_at=now(),
        )

    async def scope(self, caller: Caller) -> Scope:
        """Whose text the redactor is about to see."""
        return Scope(
            keys=await self._store.keyring.of(caller.tenant),
            settings=self.policy(caller.tenant).pii,
            run_id=caller.run_id,
            key=caller.key or "",
            user_id=caller.user_id,
            thread=caller.thread,
            lasting=caller.run_named or caller.run_proven,
        )

    async def label(self, tenant: str, text: str) -> str:
        """A name that a caller chose, made fit to store."""
        keys = await self._store.keyring.of(tenant)
        return await self._redactor.label(keys, self.policy(tenant).pii, text[:LONGEST_NAME])

    async def snapshot(self, caller: Caller, step_id: str, value: Json) -> None:
        """Keep a value with a caller's run, masked and sealed."""
        self._redactor.snapshot(await self.scope(caller), step_id, value)

    async def _for_user(self, caller: Caller, name: str) -> Caller:
        name = shortened(name)
        if (user_id := await find_user(self._store, caller.tenant, name)) is None:
            await self.count(caller, "new_users_per_minute")
            user_id = await find_or_add_user(self._store, caller.tenant, name)
        return msgspec.structs.replace(caller, user=name, user_id=user_id)

    async def _tag(self, tenant: str, header: str, value: str | None) -> str | None:
        _check_length(header, value)
        return await self.label(tenant, value) if value else None

    async def _token_holder(self, token: str, tags: Tags) -> Caller:
        caller = read_token(await self._store.keyring.of(GATEWAY), token)
        if caller:
            await self.refresh(caller.tenant)
        if caller and caller.tenant in self.policies.closed:
            raise _closed()
        if caller is None or not await self._is_in_good_standing(caller):
            raise _unknown_key()
        if self.token_has_ended and await self.token_has_ended(caller):
            raise Refusal(401, "token_expired", "This run token's task has ended.")
        if caller.is_application:
            own = await self.admit(caller.tenant, tags)
            return msgspec.structs.replace(
                own, run_id=caller.run_id, run_named=True, is_eval=caller.is_eval, cost_cap=caller.cost_cap
            )
        trace = _TRACEPARENT.match(tags.traceparent or "")
        return msgspec.structs.replace(
            caller,
            route=await self._tag(caller.tenant, "route", tags.route) or caller.route,
            span_id=trace[2] if trace and trace[1] == caller.trace_id else caller.span_id,
        )

    async def _is_in_good_standing(self, caller: Caller) -> bool:
        """A token dies with its tenant, with the key that began its run, and with its erased end user."""
        loaded = self.policies.by_tenant.get(caller.tenant)
        if loaded is None:
            return False
        keys = (key for key in loaded.policy.keys if key.name == caller.key)
        if caller.key is not None and all(key.has_expired(now()) for key in keys):
            return False
        return (
            caller.user is None or await find_user(self._store, caller.tenant, caller.user) == caller.user_id
        )


def _is_observed(policy: Policy, kind: Kind) -> bool:
    """Observing never opens what keeps tenants, agents' state or the gateway's own network apart."""
    return policy.mode == "observe" and kind not in (*STATE_KINDS, "ids", "webhooks")


def _check_length(header: str, value: str | None) -> None:
    if value and len(value) > LONGEST_NAME:
        raise bad_request(f"The header x-sluiceway-{header} is longer than {LONGEST_NAME} characters.")


def _unknown_key() -> Refusal:
    return Refusal(401, "invalid_api_key", "This key is not known.")


def _closed() -> Refusal:
    message = "This tenant is closed until its policy file is mended. `sluiceway policy check` says how."
    return Refusal(503, "policy_invalid", message)
