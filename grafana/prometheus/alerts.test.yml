# promtool test rules alerts.test.yml
# Each alert has a series that must fire it and one that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: budgets, as two replicas report them
    interval: 1m
    input_series:
      - {series: 'sluiceway_spend_usd{tenant="acme", period="day", instance="a"}', values: 46x40}
      - {series: 'sluiceway_budget_usd{tenant="acme", period="day", instance="a"}', values: 50x40}
      - {series: 'sluiceway_spend_usd{tenant="globex", period="month", instance="a"}', values: 300x40}
      - {series: 'sluiceway_spend_usd{tenant="globex", period="month", instance="b"}', values: 300x40}
      - {series: 'sluiceway_budget_usd{tenant="globex", period="month", instance="a"}', values: 500x40}
      - {series: 'sluiceway_budget_usd{tenant="globex", period="month", instance="b"}', values: 500x40}
      - {series: 'sluiceway_spend_usd{tenant="on-pace", period="month", instance="a"}', values: 260x40}
      - {series: 'sluiceway_budget_usd{tenant="on-pace", period="month", instance="a"}', values: 500x40}
      - {series: 'sluiceway_spend_usd{tenant="frozen", period="month", instance="a"}', values: 5x40}
      - {series: 'sluiceway_budget_usd{tenant="frozen", period="month", instance="a"}', values: 0x40}
      - {series: 'sluiceway_spend_usd{tenant="early", period="month", instance="a"}', values: 20x40}
      - {series: 'sluiceway_budget_usd{tenant="early", period="month", instance="a"}', values: 500x40}
      - {series: 'sluiceway_month_forecast_usd{tenant="early", instance="a"}', values: 900x40}
      - {series: 'sluiceway_month_forecast_usd{tenant="globex", instance="a"}', values: 600x40}
      - {series: 'sluiceway_month_forecast_usd{tenant="globex", instance="b"}', values: 600x40}
      - {series: 'sluiceway_month_forecast_usd{tenant="on-pace", instance="a"}', values: 520x40}
      - {series: 'sluiceway_month_forecast_usd{tenant="frozen", instance="a"}', values: 10x40}
      - {series: 'sluiceway_cost_usd_total{tenant="globex", instance="a"}', values: 0+0.5x40}
      - {series: 'sluiceway_cost_usd_total{tenant="globex", instance="b"}', values: 0+0.5x40}
      - {series: 'sluiceway_cost_usd_total{tenant="on-pace", instance="a"}', values: 0+0.01x40}
      - {series: 'sluiceway_unpriced_calls_total{tenant="acme", model="qwen-max"}', values: 0 1x39}
      - {series: 'sluiceway_unpriced_calls_total{tenant="acme", model="priced-since"}', values: 7x40}
    alert_rule_test:
      - alertname: SluicewayBudgetNearlySpent
        eval_time: 35m
        exp_alerts:
          - exp_labels: {tenant: acme, period: day, severity: warning}
            exp_annotations: {summary: "acme has used 92% of this day's budget."}
      - {alertname: SluicewayBudgetBurningFast, eval_time: 20m}
      - alertname: SluicewayBudgetBurningFast
        eval_time: 35m
        exp_alerts:
          - exp_labels: {tenant: globex, severity: critical}
            exp_annotations: {summary: globex spent over 5% of its monthly budget in the last hour.}
      - alertname: SluicewayBudgetWillRunOut
        eval_time: 35m
        exp_alerts:
          - exp_labels: {tenant: globex, severity: warning}
            exp_annotations: {summary: globex is on course for 120% of its monthly budget.}
      - alertname: SluicewayCallsWithoutPrice
        eval_time: 35m
        exp_alerts:
          - exp_labels: {model: qwen-max, severity: warning}
            exp_annotations:
              summary: No price is known for qwen-max, so its cost is missing. Set `price` in the config.

  - name: errors
    interval: 1m
    input_series:
      - {series: 'up{job="sluiceway", instance="a"}', values: 0x20}
      - {series: 'up{job="sluiceway", instance="restarted"}', values: 1x13 0 0 1x5}
      - {series: 'sluiceway_calls_total{upstream="openai", outcome="ok"}', values: 0+80x20}
      - {series: 'sluiceway_calls_total{upstream="openai", outcome="timeout"}', values: 0+20x20}
      - {series: 'sluiceway_calls_total{upstream="misused", outcome="rejected"}', values: 0+50x20}
      - {series: 'sluiceway_calls_total{upstream="quiet", outcome="error"}', values: 0+0.2x20}
      - {series: 'sluiceway_a2a_calls_total{agent="billing", outcome="error"}', values: 0+2x20}
      - {series: 'sluiceway_a2a_calls_total{agent="shipping", outcome="error"}', values: 0+2x20}
      - {series: 'sluiceway_a2a_calls_total{agent="shipping", outcome="ok"}', values: 0+200x20}
      - {series: 'sluiceway_refusals_total{code="store_unavailable"}', values: 0+2x20}
      - {series: 'sluiceway_refusals_total{code="invalid_api_key"}', values: 0+200x20}
    alert_rule_test:
      - alertname: SluicewayDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: sluiceway, instance: a, severity: critical}
            exp_annotations: {summary: "a is down, or refuses the admin token."}
      - alertname: SluicewayUpstreamErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {upstream: openai, severity: critical}
            exp_annotations: {summary: 20% of calls to openai fail.}
      - alertname: SluicewayAgentErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {agent: billing, severity: critical}
            exp_annotations: {summary: 100% of calls to the agent billing fail.}
      - alertname: SluicewayOwnErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {code: store_unavailable, severity: critical}
            exp_annotations: {summary: The gateway is refusing requests with store_unavailable. Its log has the cause.}

  - name: upstreams, tools and waste
    interval: 1m
    input_series:
      - {series: 'sluiceway_upstream_healthy{upstream="east", model="m", instance="a"}', values: 0x30}
      - {series: 'sluiceway_upstream_healthy{upstream="east", model="m", instance="b"}', values: 1x30}
      - {series: 'sluiceway_upstream_healthy{upstream="east", model="typo"}', values: 0x30}
      - {series: 'sluiceway_upstream_healthy{upstream="west", model="m"}', values: 1x30}
      - {series: 'sluiceway_calls_total{upstream="east", model="m", outcome="error"}', values: 0+1x30}
      - {series: 'sluiceway_calls_total{upstream="east", model="typo", outcome="rejected"}', values: 0 3x29}
      - {series: 'sluiceway_calls_total{upstream="west", model="m", outcome="error"}', values: 0+1x30}
      - {series: 'sluiceway_mcp_calls_total{server="crm", outcome="timeout"}', values: 0+2x30}
      - {series: 'sluiceway_mcp_calls_total{server="crm", outcome="ok"}', values: 0+6x30}
      - {series: 'sluiceway_mcp_calls_total{server="search", outcome="tool_error"}', values: 0+9x30}
      - {series: 'sluiceway_mcp_calls_total{server="quiet", outcome="error"}', values: 0+0.2x30}
      - {series: 'sluiceway_waste_usd_total{tenant="acme", kind="loop"}', values: 0+0.4x30}
      - {series: 'sluiceway_cost_usd_total{tenant="acme"}', values: 0+1x30}
      - {series: 'sluiceway_waste_usd_total{tenant="large", kind="loop"}', values: 0+0.4x30}
      - {series: 'sluiceway_cost_usd_total{tenant="large"}', values: 0+10x30}
      - {series: 'sluiceway_waste_usd_total{tenant="small", kind="loop"}', values: 0+0.001x30}
      - {series: 'sluiceway_cost_usd_total{tenant="small"}', values: 0+0.001x30}
    alert_rule_test:
      - alertname: SluicewayUpstreamUnhealthy
        eval_time: 25m
        exp_alerts:
          - exp_labels: {upstream: east, model: m, severity: warning}
            exp_annotations: {summary: "m at east keeps failing. `sluiceway doctor --connect` may say why."}
      - alertname: SluicewayToolErrors
        eval_time: 25m
        exp_alerts:
          - exp_labels: {server: crm, severity: critical}
            exp_annotations: {summary: 25% of calls to the MCP server crm fail.}
      - alertname: SluicewayWasteHigh
        eval_time: 25m
        exp_alerts:
          - exp_labels: {tenant: acme, severity: warning}
            exp_annotations: {summary: "acme wasted 40% of the last hour's spend."}

  - name: approvals
    interval: 1m
    input_series:
      - {series: 'sluiceway_held_calls_total{tenant="acme", tool="send", rule="targets"}', values: 0+1x70}
      - {series: 'sluiceway_held_calls_total{tenant="acme", tool="refund", rule="approval"}', values: 0+9x70}
      - {series: 'sluiceway_held_calls_total{tenant="globex", tool="send", rule="targets"}', values: 0+0.1x70}
      - {series: 'sluiceway_approvals_waiting{tenant="acme"}', values: 2x70}
      - {series: 'sluiceway_approvals_total{tenant="acme", verdict="expired"}', values: 0+1x70}
      - {series: 'sluiceway_approvals_waiting{tenant="busy"}', values: 9x70}
      - {series: 'sluiceway_approvals_total{tenant="busy", verdict="approved"}', values: 0x30 1x39}
      - {series: 'sluiceway_approvals_waiting{tenant="idle"}', values: 0x70}
    alert_rule_test:
      - alertname: SluicewayFlowRuleHolding
        eval_time: 20m
        exp_alerts:
          - exp_labels: {tenant: acme, tool: send, severity: warning}
            exp_annotations: {summary: Calls of acme to send keep being held after untrusted reads.}
      - {alertname: SluicewayApprovalsUnattended, eval_time: 50m}
      - alertname: SluicewayApprovalsUnattended
        eval_time: 65m
        exp_alerts:
          - exp_labels: {tenant: acme, severity: warning}
            exp_annotations: {summary: "Approvals of acme are waiting, and nobody has decided one for an hour."}

  - name: loops
    interval: 1m
    input_series:
      - {series: 'sluiceway_runs_total{tenant="acme", graph="support", reason="hop_limit"}', values: 0+1x10}
      - {series: 'sluiceway_runs_total{tenant="acme", graph="once", reason="hop_limit"}', values: 0 1x9}
      - {series: 'sluiceway_runs_total{tenant="acme", graph="orders", reason="rejected"}', values: 0+9x10}
      - {series: 'sluiceway_denials_total{tenant="globex", rule="limits.run_depth"}', values: 0+1x10}
      - {series: 'sluiceway_denials_total{tenant="initech", rule="allow.models"}', values: 0+9x10}
    alert_rule_test:
      - alertname: SluicewayRunsLooping
        eval_time: 10m
        exp_alerts:
          - exp_labels: {tenant: acme, graph: support, severity: warning}
            exp_annotations: {summary: "Runs of acme keep hitting a limit on hops, turns, calls or depth."}
          - exp_labels: {tenant: globex, severity: warning}
            exp_annotations: {summary: "Runs of globex keep hitting a limit on hops, turns, calls or depth."}

  - name: upkeep
    interval: 1m
    input_series:
      - {series: 'sluiceway_chore_failing{chore="policies", instance="a"}', values: 1x10}
      - {series: 'sluiceway_chore_failing{chore="config", instance="a"}', values: 0x10}
      - {series: 'sluiceway_chore_failing{chore="duckdb", instance="a"}', values: 1x10}
      - {series: 'sluiceway_recorder_lag_seconds{instance="a"}', values: 0+60x10}
      - {series: 'sluiceway_recorder_lag_seconds{instance="b"}', values: 4x10}
      - {series: 'sluiceway_captures_shed_total{tenant="acme"}', values: 0 3x9}
      - {series: 'sluiceway_captures_shed_total{tenant="globex"}', values: 3x10}
    alert_rule_test:
      - alertname: SluicewayEditRefused
        eval_time: 2m
        exp_alerts:
          - exp_labels: {chore: policies, instance: a, severity: critical}
            exp_annotations:
              summary: a refused an edit to its policies, which is not in force. Its log names the line.
      - {alertname: SluicewayChoreFailing, eval_time: 2m}
      - alertname: SluicewayChoreFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {chore: duckdb, instance: a, severity: warning}
            exp_annotations: {summary: The duckdb chore of a is failing.}
      - alertname: SluicewayRecorderLag
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "DuckDB on a is 10m 0s behind. Is the file open in another program?"}
      - alertname: SluicewayCapturesShed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {tenant: acme, severity: warning}
            exp_annotations:
              summary: Content of acme could not be masked, and is not shown. Costs are not affected.
