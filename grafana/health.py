"""The dashboard of gateway health and governance."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.panels import board, lines, number, of, quantile, ranking, rate, share, total

CALLS = of("calls_total")
ERRORS = of("calls_total", 'outcome=~"error|timeout|rate_limited"')
ALL_TENANTS = "Over all tenants."


def dashboard() -> Dashboard:
    overhead = "Time in the gateway before a request left it: policy, masking and the budget hold."
    headline = [
        number("Model calls", "Attempts in the time range.", f"round({total(CALLS)})", "short"),
        number(
            "Upstream errors",
            "The share of attempts that failed, timed out or were rate-limited.",
            share(total(ERRORS), total(CALLS)),
            "percentunit",
            warn=[0.01, 0.05],
        ),
        number("In flight", "Calls being served now.", f"sum({of('calls_in_flight')})", "short"),
        number(
            "Failing chores",
            "Such as a refused edit to a policy. /readyz names them, and the log has the cause.",
            "sum(max by (chore) (sluiceway_chore_failing))",
            "short",
            warn=[1, 1],
        ),
        number(
            "Captures not masked",
            "Content that could not be masked in the time range. It stays encrypted.",
            f"round({total(of('captures_shed_total'))} or vector(0))",
            "short",
            warn=[1],
        ),
        number(
            "Spans lost",
            f"In the time range. {ALL_TENANTS}",
            f"round({total('sluiceway_spans_lost_total')})",
            "short",
            warn=[1],
        ),
    ]
    upstreams = [
        lines(
            "Calls",
            "By how each attempt ended.",
            {"{{outcome}}": rate(CALLS, "outcome")},
            "reqps",
            stacked=True,
            width=8,
        ),
        lines(
            "Error rate",
            "By upstream.",
            {"{{upstream}}": share(rate(ERRORS, "upstream"), rate(CALLS, "upstream"))},
            "percentunit",
            width=8,
        ),
        lines(
            "Retries and fallbacks",
            "Attempts after a request's first.",
            {
                "retries of {{model}}": rate(of("retries_total"), "model"),
                "fallbacks to {{model}}": rate(of("fallbacks_total"), "model"),
            },
            "reqps",
            width=8,
        ),
        lines(
            "Latency, 95th percentile",
            ALL_TENANTS,
            {"{{model}}": quantile(0.95, "call_duration_seconds", "model")},
            "s",
            width=8,
        ),
        lines(
            "Time to first token, 95th percentile",
            f"Streams only. {ALL_TENANTS}",
            {"{{model}}": quantile(0.95, "time_to_first_token_seconds", "model")},
            "s",
            width=8,
        ),
        lines(
            "The gateway's overhead",
            f"{overhead} {ALL_TENANTS}",
            {
                "median": quantile(0.5, "overhead_seconds"),
                "99th percentile": quantile(0.99, "overhead_seconds"),
            },
            "s",
            width=8,
        ),
    ]
    healthy = "min by (upstream, model, key_of) (sluiceway_upstream_healthy)"
    upstreams += [
        lines(
            "Upstream health",
            f"The share of each upstream's models and keys that are not cooling down. {ALL_TENANTS}",
            {"{{upstream}}": f"avg by (upstream) ({healthy})"},
            "percentunit",
            width=16,
        ),
        ranking(
            "Cooling down",
            f"How many keys have failed for each model, and not answered since. {ALL_TENANTS}",
            f"count by (upstream, model) ({healthy} == 0)",
            "{{upstream}}: {{model}}",
            "short",
            warn=[1, 1],
        ),
    ]
    governance = [
        ranking(
            "Denials by rule",
            "`would_deny` and `would_hold` are what a policy in `observe` mode let pass.",
            f"round({total(of('denials_total'), 'tenant, rule, action')})",
            "{{tenant}}: {{rule}} ({{action}})",
            "short",
        ),
        lines(
            "Refused requests",
            "Unknown keys have no tenant, and show only under All.",
            {"{{status}} {{code}}": rate(of("refusals_total"), "status, code")},
            "reqps",
            stacked=True,
            width=8,
        ),
        ranking(
            "Personal data found",
            "Values, by type.",
            f"round({total(of('pii_hits_total'), 'type')})",
            "{{type}}",
            "short",
        ),
    ]
    recorder = [
        lines(
            "Recorder lag",
            "The age of the oldest record that DuckDB lacks.",
            {"{{instance}}": "sluiceway_recorder_lag_seconds"},
            "s",
            width=8,
        ),
        lines(
            "Recorder backlog",
            "Records that DuckDB lacks.",
            {"{{instance}}": "sluiceway_recorder_backlog_records"},
            "short",
            width=8,
        ),
        lines(
            "Capture queue",
            "Content that waits to be masked.",
            {"{{instance}}": "sluiceway_capture_queue_bytes"},
            "bytes",
            width=8,
        ),
    ]
    rows = {"Health": headline, "Upstreams": upstreams, "Governance": governance, "Recorder": recorder}
    return board("health", "health and governance", "Errors, latency, denials and recording.", "6h", rows)
