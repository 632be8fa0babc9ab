"""Who is calling, and as part of which run."""

import hashlib
from contextvars import ContextVar
from decimal import Decimal

import msgspec


class Tags(msgspec.Struct, frozen=True, kw_only=True):
    """What a caller says about itself. Tags label records, and never grant anything."""

    agent: str | None = None
    route: str | None = None
    run: str | None = None
    user: str | None = None
    traceparent: str | None = None
    tracestate: str | None = None


class CostCap(msgspec.Struct, frozen=True):
    """A budget that the runs of one command share, on top of their tenant's. `--max-cost` sets it."""

    id: str
    dollars: Decimal


class Caller(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Plain values, which a run token or a checkpoint can carry. The policy is looked up at each use."""

    tenant: str
    key: str | None
    """The name of the key that began the run. None where the run began in the user's own process."""
    approver: bool = False
    for_users: bool = True
    """False for a key that may neither name an end user nor see what is theirs."""
    agents: tuple[str, ...] = ()
    """The proven agents on the way here, outermost first. Each one's rules narrow the tenant's."""
    agent: str | None = None
    route: str | None = None
    run_id: str
    run_named: bool = False
    """The caller chose the run id. Otherwise the gateway made it up for this one call."""
    run_proven: bool = False
    """A token or a graph vouches for the run and the end user, so that headers cannot change them."""
    outer_run: str | None = None
    """One of several equal runs that may have caused this one. Its caps and its flow mark apply here."""
    hops: tuple[str, ...] = ()
    """The A2A agents that this call came through. Its length is the run's depth."""
    user: str | None = None
    user_id: str | None = None
    user_in_body: bool = False
    """The end user comes from a model request's own field, which the API's other routes lack."""
    thread: str | None = None
    thread_digest: str | None = None
    """What stands for its conversation in the ledger."""
    graph: str | None = None
    """The graph that it is working for, with its `version`."""
    version: str | None = None
    parent_id: str | None = None
    """The call that caused this one."""
    own_functions: tuple[str, ...] = ()
    """Functions by which a graph steers itself in one model call, such as members. They are no tools."""
    checks_calls: bool = False
    """A graph's own loop reads the reply. It checks each tool that it runs, and corrects an invented name."""
    inferred: bool = False
    is_eval: bool = False
    """The operator's experiment, for which the tenant is not charged. No header or run id can claim this."""
    cost_cap: CostCap | None = None
    is_application: bool = False
    """In a token: it stands in for an application's own key, and fixes only the run and who pays."""
    trace_id: str | None = None
    span_id: str | None = None
    """The span that anything done for this caller sits under."""
    sampled: bool = True
    tracestate: str | None = None

    def __repr__(self) -> str:
        return f"Caller(tenant={self.tenant!r}, agent={self.agent!r}, run_id={self.run_id!r})"

    def as_agent(self, name: str) -> "Caller":
        """The same run, continued by an agent whose identity the gateway itself has proven."""
        return msgspec.structs.replace(self, agents=(*self.agents, name), agent=name, approver=False)

    @property
    def names_run_itself(self) -> bool:
        """A trace alone does not, since an MCP client may begin a new one for each call."""
        return self.run_named and self.run_id != self.trace_id

    @property
    def paying_user(self) -> str | None:
        """An eval that plays an end user's words is erased with them, but spends none of their budget."""
        return None if self.is_eval and self.user is None else self.user_id

    @property
    def speaks_for_all(self) -> bool:
        """A key for users that names none speaks for all of them. A token or a graph never does."""
        return self.for_users and self.user_id is None and not self.run_proven

    def may_see(self, user_id: str | None) -> bool:
        """Whether something of an end user's (or of nobody's) is open to this caller of the same tenant."""
        return not user_id or user_id == self.user_id or self.speaks_for_all

    def may_join(self, user_id: str | None) -> bool:
        """A header asks for an end user's own thread. A name in the body only comes along with the call."""
        return bool(user_id) or not self.user_id or self.user_in_body

    def may_follow(self, starter: "Caller", restores: bool) -> bool:
        """Whether a graph run or a thread that `starter` began is open to this caller of the same tenant.

        A run's output holds real values, so where the policy `restores` them it stays with its own key.
        """
        if not self.may_see(starter.user_id):
            return False
        if self.run_proven:  # a token: its own run, or one that the same agent began
            # Any key can name any run and get a token for it, so the run's id alone proves nothing.
            return self.key == starter.key and (
                self.run_id == starter.run_id or self.agents == starter.agents
            )
        return self.approver or self.key == starter.key or not (self.agents or (restores and starter.key))


current_caller: ContextVar[Caller | None] = ContextVar("current_caller", default=None)
"""Whom the running task is serving. It labels log lines, and decides nothing."""


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
