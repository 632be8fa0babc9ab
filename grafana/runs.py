"""The dashboard of routing and runs."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.panels import board, lines, number, of, quantile, ranking, rate, share, shared, total

RUNS = of("runs_total")
FAILED = of("runs_total", 'status="failed"')
LOOPS = of("runs_total", 'reason=~"hop_limit|turn_limit|loop_limit|run_limit_exceeded"')
DECISIONS = of("routing_decisions_total")
A2A = of("a2a_calls_total")
TOOLS = of("mcp_calls_total")
TOOL_FAILURES = of("mcp_calls_total", 'outcome!~"ok|cancelled"')
WAITING = shared(of("approvals_waiting"), "tenant")
ALL_TENANTS = "Over all tenants."


def dashboard() -> Dashboard:
    by_router = total(of("routing_decisions_total", 'decided_by=~"router|rule"'))
    handed_back = total(of("steps_total", 'kind="handback"'))
    failed_steps = total(of("steps_total", 'status="failed"'), "graph, node")
    headline = [
        number("Runs", "Finished in the time range.", f"round({total(RUNS)})", "short"),
        number(
            "Failed", "The share of runs.", share(total(FAILED), total(RUNS)), "percentunit", warn=[0.02, 0.1]
        ),
        number("Loops stopped", "Runs that hit a bound.", f"round({total(LOOPS)})", "short", warn=[1]),
        number(
            "Routed without a model",
            "The share of decisions that a rule or a fitted router made.",
            share(by_router, total(DECISIONS)),
            "percentunit",
        ),
        number(
            "Handed back",
            "The share of decisions whose member said that the task was not its own.",
            share(handed_back, total(DECISIONS)),
            "percentunit",
            warn=[0.05, 0.15],
        ),
        number("Waiting for a person", "Approvals and questions, now.", f"sum({WAITING})", "short"),
        lines(
            "Runs per minute",
            "By how they ended.",
            {"{{status}}": f"60 * {rate(RUNS, 'status')}"},
            "short",
            stacked=True,
            width=8,
        ),
        lines(
            "Run duration, 95th percentile",
            f"Waits for people included. {ALL_TENANTS}",
            {"{{graph}}": quantile(0.95, "run_duration_seconds", "graph")},
            "s",
            width=8,
        ),
        ranking(
            "Why runs failed",
            "In the time range.",
            f"round({total(FAILED, 'graph, reason')})",
            "{{graph}}: {{reason}}",
            "short",
        ),
    ]
    hops = f"{rate('sluiceway_run_hops_sum', 'graph')} / {rate('sluiceway_run_hops_count', 'graph')}"
    routing = [
        ranking(
            "Members chosen",
            "In the time range.",
            f"round({total(DECISIONS, 'graph, choice')})",
            "{{graph}}: {{choice}}",
            "short",
        ),
        lines(
            "Decisions per minute",
            "By what decided.",
            {"{{decided_by}}": f"60 * {rate(DECISIONS, 'decided_by')}"},
            "short",
            stacked=True,
            width=8,
        ),
        lines(
            "Hops per run",
            f"The mean. A rise is an early sign of loops. {ALL_TENANTS}",
            {"{{graph}}": hops},
            "short",
            width=8,
        ),
    ]
    nodes = [
        lines(
            "Node duration, 95th percentile",
            ALL_TENANTS,
            {"{{graph}}: {{node}}": quantile(0.95, "step_duration_seconds", "graph, node")},
            "s",
            width=16,
        ),
        ranking(
            "Node failures",
            "The share of attempts, in the time range.",
            share(failed_steps, total(of("steps_total"), "graph, node")),
            "{{graph}}: {{node}}",
            "percentunit",
            warn=[0.02, 0.1],
        ),
    ]
    agents = [
        lines(
            f"A2A {title}",
            "The share of calls to each agent.",
            {
                "{{agent}}": share(
                    rate(of("a2a_calls_total", f'outcome="{outcome}"'), "agent"), rate(A2A, "agent")
                )
            },
            "percentunit",
            width=8,
        )
        for title, outcome in (("success", "ok"), ("timeouts", "timeout"))
    ]
    agents.append(
        lines(
            "A2A duration, 95th percentile",
            ALL_TENANTS,
            {"{{agent}}": quantile(0.95, "a2a_duration_seconds", "agent")},
            "s",
            width=8,
        )
    )
    tools = [
        lines(
            "Tool calls per minute",
            "Over MCP, by how they ended. `tool_error` is a failure that the tool itself reported.",
            {"{{outcome}}": f"60 * {rate(TOOLS, 'outcome')}"},
            "short",
            stacked=True,
            width=8,
        ),
        ranking(
            "Tool failures",
            "The share of calls, in the time range.",
            share(total(TOOL_FAILURES, "server, tool"), total(TOOLS, "server, tool")),
            "{{server}}: {{tool}}",
            "percentunit",
            warn=[0.02, 0.1],
        ),
        lines(
            "Tool duration, 95th percentile",
            ALL_TENANTS,
            {"{{server}}": quantile(0.95, "mcp_duration_seconds", "server")},
            "s",
            width=8,
        ),
    ]
    approvals = [
        ranking(
            "Held tool calls",
            "In the time range. `targets` is a flow rule, which holds an action after an untrusted read.",
            f"round({total(of('held_calls_total'), 'tenant, tool, rule')})",
            "{{tenant}}: {{tool}} ({{rule}})",
            "short",
            width=6,
        ),
        lines(
            "Waiting approvals",
            "By tenant.",
            {"{{tenant}}": f"{WAITING} > 0"},
            "short",
            stacked=True,
            width=6,
        ),
        ranking(
            "Verdicts",
            "In the time range.",
            f"round({total(of('approvals_total'), 'verdict')})",
            "{{verdict}}",
            "short",
            width=6,
        ),
        lines(
            "Time to a verdict", ALL_TENANTS, {"median": quantile(0.5, "approval_wait_seconds")}, "s", width=6
        ),
    ]
    rows = {
        "Runs": headline,
        "Routing": routing,
        "Nodes": nodes,
        "Remote agents": agents,
        "Tools": tools,
        "Approvals and held actions": approvals,
    }
    return board("runs", "routing and runs", "Which way runs go, and where they fail.", "6h", rows)
