"""Every metric, declared once, and what each record adds to them."""

import functools
import sys

from cachetools import LRUCache

from sluiceway.metering.telemetry.series import Family
from sluiceway.store.errors import Refusal
from sluiceway.store.records.audit import Audit, HeldCallSettled
from sluiceway.store.records.calls import Call
from sluiceway.store.records.runs import RunUpdate, Step

CALL_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)
OVERHEAD_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5)
STEP_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 15, 60, 300)
WAIT_SECONDS = (1, 10, 60, 300, 900, 3600, 4 * 3600, 86_400)
HOPS = (1, 2, 3, 5, 8, 13, 24)
FINISHED = ("done", "failed", "cancelled")
COST_LABELS = "tenant agent route model"

_counter = functools.partial(Family, "counter")
_histogram = functools.partial(Family, "histogram")
_gauge = functools.partial(Family, "gauge")


class Metrics:
    """Histograms carry no tenant, because each of their series is a dozen lines.

    The label `outcome` is `ok`, `timeout`, `rate_limited`, `cancelled` (the caller left), `rejected` (another
    4xx) or `error` (a 5xx, a broken stream, a failed task, or a 401, which means that the gateway's key is
    wrong). Labels that callers choose are limited to between 50 and 500 series, until a restart. Above half a
    million lines, lower `cost_series` or raise Prometheus's `scrape_timeout`.

    A Prometheus server is known by its address and a `User-Agent` that starts with `Prometheus/`. Two behind
    one address need different `params` in their scrape configs, such as `replica: [b]`. Any other scraper
    gets each value at once, with no timestamp.

    Cost, tokens, savings and unpriced calls are read from the ledger, and each call is counted by one
    process: whichever is scraped next, within an hour. So they include the calls of a killed process and of a
    Python program that shares the data folder, and their split by `instance` has no meaning. A process that
    stops loses those that another client scraped first, or that nobody scraped for a minute. The other
    counters lose their last scrape interval.

    With workers, the first keeps the totals, so only its death resets them. A worker that does not answer in
    2 s is counted later, and `chore_failing` shows `metrics`. An upstream is healthy only if every worker
    finds it so.
    """

    def __init__(self) -> None:
        self.cost = _counter(
            "cost_usd_total", "Cost of model calls in US dollars.", COST_LABELS, chosen="agent route model"
        )
        # These two take the labels that `cost` has admitted, and so are bounded with it.
        self.tokens = _counter(
            "tokens_total",
            "Tokens, each under one type: `fresh`, `cached`, `cache_write`, `output` or `reasoning`.",
            f"{COST_LABELS} type",
            limit=sys.maxsize,
        )
        self.savings = _counter(
            "cache_savings_usd_total",
            "US dollars saved by prompt caching, on the calls where it saved something.",
            COST_LABELS,
            limit=sys.maxsize,
        )
        self.waste = _counter(
            "waste_usd_total",
            "The part of the cost that was wasted, by `kind`: `loop`, `repeat`, `retry`, `hand_back` or"
            " `cache_miss`. It follows the DuckDB file, so it is about ten seconds behind.",
            "tenant kind",
        )
        self.unpriced = _counter(
            "unpriced_calls_total",
            "Calls with no known price, which the cost metrics leave out.",
            "tenant model",
            chosen="model",
        )

        by_model = functools.partial(_counter, chosen="model")
        self.calls = by_model("calls_total", "Attempts to reach a model.", "tenant upstream model outcome")
        self.retries = by_model(
            "retries_total", "Repeated attempts at the model that was asked for.", "tenant upstream model"
        )
        self.fallbacks = by_model("fallbacks_total", "Attempts at a fallback model.", "tenant upstream model")
        self.dropped = _counter(
            "dropped_fields_total",
            "Translated calls in which this field was dropped or weakened.",
            "tenant field",
            chosen="field",
        )
        latency = functools.partial(
            _histogram, labels="upstream model", chosen="model", limit=50, bounds=CALL_SECONDS
        )
        self.duration = latency(
            "call_duration_seconds", "Duration of successful model calls, to the last byte."
        )
        self.first_token = latency("time_to_first_token_seconds", "Time until a stream's first event.")
        self.overhead = _histogram(
            "overhead_seconds", "Time in the gateway before a request left it.", bounds=OVERHEAD_SECONDS
        )
        self.a2a_calls = _counter(
            "a2a_calls_total", "Attempts to reach an A2A agent.", "tenant agent outcome", chosen="agent"
        )
        self.a2a_duration = _histogram(
            "a2a_duration_seconds", "Duration of A2A calls.", "agent", chosen="agent", bounds=CALL_SECONDS
        )
        self.mcp_calls = _counter(
            "mcp_calls_total",
            "Calls to an MCP server. The outcome `tool_error` is a failure that the tool itself reported.",
            "tenant server tool outcome",
            chosen="tool",
        )
        self.mcp_duration = _histogram(
            "mcp_duration_seconds", "Duration of MCP calls.", "server", chosen="server", bounds=CALL_SECONDS
        )

        self.runs = _counter(
            "runs_total",
            "Finished runs of graphs. `reason` is a code such as `hop_limit`.",
            "tenant graph status reason",
            chosen="graph reason",
            limit=200,
        )
        by_graph = functools.partial(_histogram, labels="graph", chosen="graph")
        self.run_duration = by_graph(
            "run_duration_seconds",
            "Duration of finished runs, including waits for people.",
            bounds=CALL_SECONDS,
        )
        self.run_hops = by_graph("run_hops", "Members chosen in a finished run.", bounds=HOPS)
        self.steps = _counter(
            "steps_total",
            "Attempts at nodes and tools, hand-backs, failed decisions, and further graphs within a run.",
            "tenant graph node kind status",
            chosen="graph node",
            limit=500,
        )
        self.step_duration = _histogram(
            "step_duration_seconds",
            "Duration of attempts at nodes and tools.",
            "graph node",
            chosen="graph node",
            limit=200,
            bounds=STEP_SECONDS,
        )
        self.decisions = _counter(
            "routing_decisions_total",
            "Members chosen by supervisors and routers.",
            "tenant graph choice decided_by",
            chosen="graph choice",
            limit=200,
        )
        self.approvals = _counter(
            "approvals_total",
            "Approvals that were settled, in graphs and for held tool calls.",
            "tenant verdict",
        )
        self.held = _counter(
            "held_calls_total",
            "Tool calls that were held for a person. `rule` is `approval`, or `targets` for a flow rule.",
            "tenant tool rule",
            chosen="tool",
        )
        self.approval_wait = _histogram(
            "approval_wait_seconds", "Time until an approval was settled.", bounds=WAIT_SECONDS
        )
        self.denials = _counter(
            "denials_total",
            "Audited `denied`, `would_deny` and `would_hold`. A rate limit is audited once a second.",
            "tenant rule action",
            chosen="rule",
        )
        self.refusals = _counter(
            "refusals_total",
            "HTTP requests that the gateway refused. An unknown key has no tenant.",
            "tenant status code",
            chosen="code",
        )

        # The rest are read from where they are kept, at each scrape.
        self.pii_hits = _counter(
            "pii_hits_total", "Personal data values found. A resent message counts once.", "tenant type"
        )
        self.shed = _counter(
            "captures_shed_total", "Captures and snapshots that could not be masked.", "tenant"
        )
        self.spans_lost = _counter("spans_lost_total", "Spans that did not reach the collector.")
        self.spend = _gauge(
            "spend_usd",
            "The ledger's total for the tenant's `day` and `month`, and for a capped `week` or `total`.",
            "tenant period",
        )
        self.budget = _gauge(
            "budget_usd", "The policy's budget for the period, where one is set.", "tenant period"
        )
        self.elapsed = _gauge("period_elapsed_ratio", "How much of this UTC day or month is over.", "period")
        self.forecast = _gauge(
            "month_forecast_usd",
            "The spend of the tenant's month, in its own zone, at its pace so far.",
            "tenant",
        )
        self.waiting = _gauge("approvals_waiting", "Approvals and questions that await a person.", "tenant")
        self.in_flight = _gauge("calls_in_flight", "Calls that are being served.", "tenant")
        self.healthy = _gauge(
            "upstream_healthy",
            "0 from when a model's upstream is cooled down until it next answers, and otherwise 1."
            " A refused key cools it only if another upstream then serves the call."
            " `key_of` is the tenant whose own key is used, and is empty for the shared key."
            " `model` is empty for uploads.",
            "upstream model key_of",
            chosen="model",
            limit=500,
        )
        self.lag = _gauge("recorder_lag_seconds", "Age of the oldest record that DuckDB lacks.")
        self.backlog = _gauge("recorder_backlog_records", "Records that DuckDB lacks.")
        self.queued = _gauge("capture_queue_bytes", "Content that waits to be masked.")
        self.failing = _gauge(
            "chore_failing",
            "1 while an edit to `policies` or `config` is refused, or while the background job `ledger`,"
            " `duckdb`, `batches`, `retention`, `runs`, `temporal` or `metrics` fails.",
            "chore",
        )

        self.families = [each for each in vars(self).values() if isinstance(each, Family)]
        self._finished = LRUCache[tuple[str, str, float], bool](20_000)

    def charge(self, call: Call) -> None:
        """Count a call's money and tokens."""
        if not (call.cost_usd or call.input_tokens or call.output_tokens):
            return
        labels = self.cost.admit((call.tenant, call.agent or "", call.route or "", call.model or ""))
        if call.cost_usd is None:
            self.unpriced.add((call.tenant, call.model or ""))
        else:
            self.cost.add(labels, call.cost_usd)
        if call.cache_savings_usd and call.cache_savings_usd > 0:
            self.savings.add(labels, call.cache_savings_usd)
        for kind, count in (
            ("fresh", call.input_tokens - call.cached_tokens - call.cache_write_tokens),
            ("cached", call.cached_tokens),
            ("cache_write", call.cache_write_tokens),
            ("output", call.output_tokens - call.reasoning_tokens),
            ("reasoning", call.reasoning_tokens),
        ):
            if count > 0:
                self.tokens.add((*labels, kind), count)

    def observe(self, record: object) -> None:
        """Count everything about a record but its money and tokens."""
        if type(record) is Call:
            self._call(record)
        elif type(record) is Step:
            self._step(record)
        elif type(record) is RunUpdate:
            self._run(record)
        elif type(record) is Audit:
            self._audit(record)
        elif type(record) is HeldCallSettled:
            self._settled(*record)

    def refused(self, tenant: str, refusal: Refusal) -> None:
        self.refusals.add((tenant, str(refusal.status), refusal.code))

    def _audit(self, entry: Audit) -> None:
        if entry.action in ("denied", "would_deny", "would_hold"):
            self.denials.add((entry.tenant, entry.rule or "", entry.action))
        elif entry.action == "approval_requested" and entry.rule:  # a graph's pause has no rule
            tool, _, rule = entry.rule.removeprefix("tools.").rpartition(".")
            self.held.add((entry.tenant, tool, rule))

    def _settled(self, tenant: str, verdict: str, seconds: float) -> None:
        self.approvals.add((tenant, verdict))
        self.approval_wait.observe((), seconds)

    def _call(self, call: Call) -> None:
        ending = outcome(call)
        if call.overhead_ms is not None:
            self.overhead.observe((), call.overhead_ms / 1000)
        if call.kind == "a2a":
            self.a2a_calls.add((call.tenant, call.alias or "", ending))
            self.a2a_duration.observe((call.alias or "",), call.duration_ms / 1000)
            return
        where = call.upstream or "", call.model or ""
        if call.kind == "mcp":
            self.mcp_calls.add((call.tenant, *where, ending))
            self.mcp_duration.observe(where[:1], call.duration_ms / 1000)
            return
        self.calls.add((call.tenant, *where, ending))
        if call.attempt > 1 or call.fallback:
            (self.fallbacks if call.fallback else self.retries).add((call.tenant, *where))
        if ending == "ok":
            self.duration.observe(where, call.duration_ms / 1000)
        if call.first_token_ms is not None and call.status == 200:
            self.first_token.observe(where, call.first_token_ms / 1000)

    def _step(self, step: Step) -> None:
        graph, seconds = step.graph or "", step.duration_ms / 1000
        if step.kind == "approval":
            self._settled(step.tenant, step.status, seconds)
        elif step.choice:
            self.decisions.add((step.tenant, graph, step.choice, step.decided_by or ""))
        elif step.kind != "decision" or step.status == "failed":
            self.steps.add((step.tenant, graph, step.node, step.kind, step.status))
            self.step_duration.observe((graph, step.node), seconds)

    def _run(self, run: RunUpdate) -> None:
        key = run.tenant, run.run_id, run.started_at.timestamp()
        # Only a graph's run has a known end. A later graph under the same id repeats it.
        if not run.graph or run.status not in FINISHED or self._finished.get(key):
            return
        self._finished[key] = True
        graph = run.graph
        self.runs.add((run.tenant, graph, run.status, run.reason or ""))
        self.run_duration.observe((graph,), (run.updated_at - run.started_at).total_seconds())
        self.run_hops.observe((graph,), len(run.route))


def outcome(call: Call) -> str:
    """How an attempt ended, in terms that tell the caller's faults from the upstream's."""
    if call.status < 400:
        return "tool_error" if call.error == "tool_error" else "error" if call.error else "ok"
    if call.status in (408, 504):
        return "timeout"
    if call.status == 499:
        return "cancelled"
    if call.status == 429:
        return "rate_limited"
    is_our_key = call.status == 401
    return "rejected" if call.status < 500 and not is_our_key else "error"
