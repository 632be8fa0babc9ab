"""What a policy file holds. The descriptions become the JSON Schema and the reference page."""

import difflib
import functools
import re
import zoneinfo
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from sluiceway.redaction.settings import PiiSettings

FORMAT = 1
LONGEST_NAME = 256
LONGEST_RETENTION_DAYS = 36_500
LONGEST_APPROVAL_WAIT = 3600
LONGEST_APPROVAL_TIMEOUT = 30 * 86_400
LARGEST_BUDGET = Decimal(9_000_000)
LARGEST_RATE = Decimal(100_000_000)
LARGEST_MARKUP = LARGEST_SHARE = Decimal(10)

Names = tuple[str, ...]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Key(Section, frozen=True, kw_only=True):
    """A credential that callers present. The file holds only its digest."""

    name: Annotated[str, Meta(description="Identifies the key in the ledger and the audit log.")]
    sha256: Annotated[str, Meta(description="The hex digest of the key. `sluiceway key new` writes it.")]
    expires: Annotated[
        datetime | None,
        Meta(description="When the key stops working: a time, or the start of a date. UTC by default."),
    ] = None
    agent: Annotated[
        str | None, Meta(description="Calls with this key are made as this agent, under its rules.")
    ] = None
    for_users: (
        Annotated[bool, Meta(description="May act for end users. Default: unless it is an agent's.")] | None
    ) = None
    approver: Annotated[bool, Meta(description="May approve and reject paused runs.")] = False
    console: Annotated[bool, Meta(description="May see this tenant in the console.")] = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9a-fA-F]{64}", self.sha256):
            raise ValueError("`sha256` must be the key's 64-digit hex digest. `sluiceway key new` makes one.")
        if self.agent and (self.approver or self.console):
            raise ValueError(
                "an agent's key cannot have `approver` or `console`: it could approve its own work, and see"
                " every run. Make another key for the person."
            )
        if self.console and not self.acts_for_users:
            raise ValueError(
                "a key with `console` sees every end user, so it cannot have `for_users: false`."
            )

    @property
    def acts_for_users(self) -> bool:
        return not self.agent if self.for_users is None else self.for_users

    def has_expired(self, now: datetime) -> bool:
        return self.expires is not None and self.expires.replace(tzinfo=self.expires.tzinfo or UTC) <= now


class People(Section, frozen=True, kw_only=True):
    """Those who sign in through the config's `oidc`, chosen by either `group` or `email`."""

    group: Annotated[str | None, Meta(description="A group's exact name, as the provider sends it.")] = None
    email: Annotated[
        str | None, Meta(description="A verified address, in any case. `*` stands for any text.")
    ] = None

    def __post_init__(self) -> None:
        if (self.group is None) == (self.email is None) or not (self.group or self.email):
            raise ValueError("an entry needs either `group` or `email`, and not both.")
        if self.email and self.email.count("@") != 1:
            raise ValueError('`email` must have one @, as in "*@example.com".')


class PeopleRights(People, frozen=True, kw_only=True):
    """What people who sign in through the config's `oidc` may do. Give either `group` or `email`."""

    approver: Annotated[bool, Meta(description="May approve and reject paused runs and held calls.")] = False
    console: Annotated[bool, Meta(description="May see this tenant in the console.")] = False


class Allow(Section, frozen=True, kw_only=True):
    """What may be used. In a name, `*` stands for any text.

    For a tenant, a list that is left out allows nothing, except `tools` and `service_tiers`, which
    then allow anything. For an agent, it leaves the tenant's list as it is.
    """

    models: Annotated[Names | None, Meta(description="Model names, as callers ask for them.")] = None
    agents: Annotated[Names | None, Meta(description="Remote A2A agents.")] = None
    graphs: Annotated[Names | None, Meta(description="Graphs that may be run.")] = None
    mcp: Annotated[Names | None, Meta(description="MCP servers.")] = None
    tools: Annotated[
        Names | None, Meta(description="Functions and MCP tools by name, hosted tools by type.")
    ] = None
    service_tiers: Annotated[
        Names | None, Meta(description="Tiers other than the standard one, such as `priority`.")
    ] = None
    ids: Annotated[Names, Meta(description="Provider-side ids made outside the gateway.")] | None = None
    webhooks: Annotated[Names, Meta(description="URLs that notifications may be sent to.")] | None = None


class PeriodBudget(Section, frozen=True, kw_only=True):
    """Caps on cost, by the calendar of `billing.timezone`, or else of UTC."""

    day: Annotated[Decimal | None, Meta(description="US dollars for each day.")] = None
    week: Annotated[Decimal | None, Meta(description="US dollars for each week, from Monday.")] = None
    month: Annotated[Decimal | None, Meta(description="US dollars for each month.")] = None
    total: Annotated[Decimal | None, Meta(description="US dollars for all time.")] = None

    def __post_init__(self) -> None:
        if any(isinstance(cap, Decimal) and cap > LARGEST_BUDGET for cap in msgspec.structs.astuple(self)):
            raise ValueError(f"a budget can be at most {LARGEST_BUDGET} dollars. Leave it out for no cap.")


class Alert(Section, frozen=True, kw_only=True):
    """Alerts for the budgets of the tenant and of its agents, once for each share and period."""

    at: Annotated[tuple[Decimal, ...], Meta(description="Shares of a budget: 0.8 is 80%.")] = (
        Decimal("0.8"),
        Decimal(1),
    )
    webhook: Annotated[str, Meta(description="The URL that each alert is posted to, as JSON.")]

    def __post_init__(self) -> None:
        if not (self.at and all(share.is_finite() and 0 < share < LARGEST_SHARE for share in self.at)):
            raise ValueError(
                f"`at` takes shares above 0 and under {LARGEST_SHARE}, such as [0.8, 1] for 80% and 100%."
            )
        url = urlsplit(self.webhook)
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("`webhook` must be a URL that begins with http:// or https://.")


class Budget(PeriodBudget, frozen=True, kw_only=True):
    """Caps for the tenant, for each of its runs and for each of its end users."""

    run: Annotated[Decimal | None, Meta(description="US dollars for each run.")] = None
    user: Annotated[PeriodBudget, Meta(description="Caps for each end user.")] = PeriodBudget()
    alert: Alert | None = None


class Billing(Section, frozen=True, kw_only=True):
    """What the tenant is charged: cost times `rate`, plus `markup`. Its own people then see no cost."""

    currency: Annotated[str, Meta(description="An ISO 4217 code, such as `CNY`.")] = "USD"
    rate: Annotated[
        Decimal | None, Meta(description="How much of the currency a US dollar is. Needed unless it is USD.")
    ] = None
    markup: Annotated[Decimal, Meta(description="The share that is added: 0.2 is 20%.")] = Decimal(0)
    timezone: Annotated[
        str, Meta(description="The zone of the tenant's days, weeks and months, such as `Asia/Shanghai`.")
    ] = "UTC"

    def __post_init__(self) -> None:
        if not re.fullmatch("[A-Z]{3}", self.currency):
            raise ValueError(
                f"`currency` must be a code of three capitals, such as CNY, not `{self.currency}`."
            )
        if self.currency == "RMB":
            raise ValueError("`currency` for the renminbi is CNY.")
        if self.rate is None and self.currency != "USD":
            raise ValueError(f"`rate` is missing. It says how many {self.currency} a US dollar is.")
        if self.currency == "USD" and self.rate is not None and self.rate > 1:
            raise ValueError(
                "`currency` is missing, or is USD with a `rate` above 1. To add to the cost, use `markup`."
            )
        if self.rate is not None and not (self.rate.is_finite() and 0 < self.rate <= LARGEST_RATE):
            raise ValueError(f"`rate` must be above 0, and at most {LARGEST_RATE}.")
        if not (self.markup.is_finite() and 0 <= self.markup < LARGEST_MARKUP):
            raise ValueError(f"`markup` is a share from 0 to under {LARGEST_MARKUP}. For 20%, write 0.2.")
        if self.timezone not in _zones():
            close = difflib.get_close_matches(self.timezone, _zones(), n=1, cutoff=0.85)
            hint = f" Did you mean `{close[0]}`?" if close and "/" in self.timezone else ""
            raise ValueError(f"`timezone` must be a name such as Asia/Shanghai, not `{self.timezone}`.{hint}")

    @property
    def per_dollar(self) -> Decimal:
        return (self.rate or 1) * (1 + self.markup)


@functools.cache
def _zones() -> frozenset[str]:
    """Without `localtime`, which may differ from one replica to the next."""
    return frozenset(zoneinfo.available_timezones() - {"localtime"})


class Limits(Section, frozen=True, kw_only=True):
    """Limits on the tenant's traffic. One that is left out, and has no default, does not apply."""

    requests_per_minute: Annotated[
        int | None, Meta(description="Model, agent and MCP calls in the last 60 seconds.")
    ] = None
    tokens_per_minute: Annotated[
        int | None, Meta(description="Input and output tokens in the last 60 seconds.")
    ] = None
    concurrency: Annotated[int, Meta(description="Calls in flight at once.")] | None = None
    run_calls: Annotated[int, Meta(description="Calls in one run.")] | None = None
    run_depth: Annotated[int, Meta(description="How deep agents may call agents.")] | None = None
    new_users_per_minute: Annotated[int, Meta(description="End users that are named for the first time.")] = (
        6000
    )
    state_requests_per_minute: Annotated[
        int, Meta(description="Requests for state, LangGraph's checkpoints and store, feedback and threads.")
    ] = 60_000
    upload_bytes_per_day: Annotated[
        int, Meta(description="Bytes of files stored at providers. With 0, none can be uploaded.")
    ] = 10_000_000_000


class StateGrants(Section, frozen=True, kw_only=True):
    """The state namespaces that may be read and written."""

    read: Annotated[Names | None, Meta(description="Namespaces that may be read.")] = None
    write: Annotated[Names | None, Meta(description="Namespaces that may be written.")] = None


class StateRules(StateGrants, frozen=True, kw_only=True):
    """The state namespaces that may be read and written, and how they are kept."""

    per_user: Annotated[Names, Meta(description="Namespaces that each end user has to themselves.")] = ()
    max_bytes: Annotated[int, Meta(description="The quota for all of the tenant's state.")] = 100_000_000
    max_checkpoint_bytes: Annotated[
        int, Meta(description="The quota for the tenant's LangGraph checkpoints.")
    ] = 10_000_000_000


class AgentRules(Section, frozen=True, kw_only=True):
    """Narrows the tenant's rules for one proven agent."""

    allow: Allow = Allow()
    state: StateGrants = StateGrants()
    budget: PeriodBudget = PeriodBudget()


class ToolRules(Section, frozen=True, kw_only=True):
    """Rules for the tools of one name or pattern, in which `*` stands for any text."""

    approval: Annotated[
        bool | Literal["observe"],
        Meta(description="A person approves each call's arguments. `observe` only records the calls."),
    ] = False
    untrusted: Annotated[bool, Meta(description="Outsiders can write its result.")] = False
    targets: Annotated[
        Names | None,
        Meta(description="The arguments that name what it acts on. With `[]`, only its links are checked."),
    ] = None
    price: Annotated[
        Decimal | None,
        Meta(description="US dollars for each call over MCP. A tool's own entry outranks a pattern's."),
    ] = None

    def __post_init__(self) -> None:
        for name in self.targets or ():
            if not re.fullmatch(r"[^\s,，、;；*]+", name):  # it would match nothing, and so hold nothing
                raise ValueError(
                    f"`targets` takes one argument's name in each item, as in [to, cc], not `{name}`."
                )
        if self.price is not None and not (self.price.is_finite() and 0 <= self.price <= LARGEST_BUDGET):
            raise ValueError(f"`price` must be from 0 to {LARGEST_BUDGET} dollars.")


class Policy(Section, frozen=True, kw_only=True):
    """One tenant's keys, rights, budgets and limits."""

    format: Annotated[int, Meta(description="The version of this file's format.")] = FORMAT
    tenant: Annotated[str, Meta(description="The tenant's name.")]
    extends: Annotated[
        str | None, Meta(description="Shared defaults: `gold` reads them from `_gold.yaml`.")
    ] = None
    mode: Annotated[
        Literal["enforce", "observe"],
        Meta(
            description="`observe` records what `allow`, budgets and limits would refuse, and lets it pass."
        ),
    ] = "enforce"
    keys: tuple[Key, ...] = ()
    people: tuple[PeopleRights, ...] = ()
    allow: Allow = Allow()
    tools: dict[str, ToolRules] = {}
    flow: Annotated[
        Literal["enforce", "observe"],
        Meta(description="`observe` records what `untrusted` and `targets` would hold, and lets it pass."),
    ] = "enforce"
    approval_wait: Annotated[float, Meta(description="Seconds that a held call waits for a decision.")] = 30
    approval_timeout: Annotated[float, Meta(description="Seconds until a held call's approval expires.")] = (
        86_400
    )
    budget: Budget = Budget()
    billing: Billing | None = None
    limits: Limits = Limits()
    pii: PiiSettings = msgspec.field(default_factory=PiiSettings)
    state: StateRules = StateRules()
    capture_days: Annotated[
        float | None,
        Meta(description="Days for which captured messages and snapshots are kept. Default: no limit."),
    ] = None
    retention_days: Annotated[
        float | None,
        Meta(description="The same for those, finished runs, threads and masked values. Default: no limit."),
    ] = None
    agents: dict[str, AgentRules] = {}

    @property
    def timezone(self) -> str:
        return self.billing.timezone if self.billing else "UTC"

    def __post_init__(self) -> None:
        if not (0 < len(self.tenant) <= LONGEST_NAME and self.tenant.isprintable()):
            raise ValueError(f"`tenant` must be 1 to {LONGEST_NAME} printable characters.")
        if not 0 <= self.approval_wait <= LONGEST_APPROVAL_WAIT:
            raise ValueError(f"`approval_wait` must be from 0 to {LONGEST_APPROVAL_WAIT} seconds.")
        if not 0 < self.approval_timeout <= LONGEST_APPROVAL_TIMEOUT:
            raise ValueError(f"`approval_timeout` must be above 0, and at most {LONGEST_APPROVAL_TIMEOUT}.")
        if any("*" in agent for agent in self.agents):
            raise ValueError("`agents` takes exact names, so rules under one with `*` would bind nobody.")
        holders: dict[str, str | None] = {}
        for key in self.keys:
            if holders.setdefault(key.name, key.agent) != key.agent:
                raise ValueError(
                    f"the keys named `{key.name}` must have the same `agent`, as they see each other's runs."
                )
        for name, days in ("capture_days", self.capture_days), ("retention_days", self.retention_days):
            if (days or 0) > LONGEST_RETENTION_DAYS:
                raise ValueError(
                    f"`{name}` can be at most {LONGEST_RETENTION_DAYS}. Leave it out for no end."
                )
            if days == 0:
                raise ValueError(
                    f"`{name}` must be above 0. To keep no content, set `pii: {{capture: none}}`."
                )
