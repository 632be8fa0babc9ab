groups:
  # Spend and budgets come from the database, so every replica reports the same value: hence max.
  - name: sluiceway-budgets
    rules:
      - alert: SluicewayBudgetNearlySpent
        expr: |
          max by (tenant, period) (sluiceway_spend_usd)
            / (max by (tenant, period) (sluiceway_budget_usd) > 0) > 0.9
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has used {{ $value | humanizePercentage }} of this {{ $labels.period }}'s budget."

      - alert: SluicewayBudgetBurningFast
        expr: |
          sum by (tenant) (increase(sluiceway_cost_usd_total[1h]))
            / (max by (tenant) (sluiceway_budget_usd{period="month"}) > 0) > 0.05
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.tenant }} spent over 5% of its monthly budget in the last hour."

      - alert: SluicewayBudgetWillRunOut
        expr: |
          max by (tenant) (sluiceway_month_forecast_usd)
            / (max by (tenant) (sluiceway_budget_usd{period="month"}) > 0) > 1.1
          and
          max by (tenant) (sluiceway_spend_usd{period="month"})
            / max by (tenant) (sluiceway_budget_usd{period="month"}) > 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} is on course for {{ $value | humanizePercentage }} of its monthly budget."

      - alert: SluicewayCallsWithoutPrice
        expr: sum by (model) (increase(sluiceway_unpriced_calls_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "No price is known for {{ $labels.model }}, so its cost is missing. Set `price` in the config."

      - alert: SluicewayWasteHigh
        expr: |
          (sum by (tenant) (increase(sluiceway_waste_usd_total[1h])) >= 1)
            / sum by (tenant) (increase(sluiceway_cost_usd_total[1h])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} wasted {{ $value | humanizePercentage }} of the last hour's spend."

  - name: sluiceway-approvals
    rules:
      - alert: SluicewayFlowRuleHolding
        expr: sum by (tenant, tool) (increase(sluiceway_held_calls_total{rule="targets"}[15m])) >= 5
        labels: {severity: warning}
        annotations:
          summary: "Calls of {{ $labels.tenant }} to {{ $labels.tool }} keep being held after untrusted reads."

      # A queue that is busy is never empty, so this also needs an hour with no verdict from a person.
      - alert: SluicewayApprovalsUnattended
        expr: |
          max by (tenant) (sluiceway_approvals_waiting) > 0
            unless sum by (tenant) (increase(sluiceway_approvals_total{verdict!~"expired|withdrawn"}[5m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Approvals of {{ $labels.tenant }} are waiting, and nobody has decided one for an hour."

  - name: sluiceway-errors
    rules:
      - alert: SluicewayDown
        expr: up{job="sluiceway"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is down, or refuses the admin token."

      # Each error rule needs five failures too, so that one on a quiet night pages nobody.
      - alert: SluicewayUpstreamErrors
        expr: |
          (sum by (upstream) (increase(sluiceway_calls_total{outcome=~"error|timeout|rate_limited"}[5m])) >= 5)
            / sum by (upstream) (increase(sluiceway_calls_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.upstream }} fail."

      # A model stays unhealthy until it next answers, so one that nobody calls any more is left out.
      - alert: SluicewayUpstreamUnhealthy
        expr: |
          min by (upstream, model, key_of) (sluiceway_upstream_healthy) == 0
            and on (upstream, model) increase(sluiceway_calls_total{outcome!~"ok|cancelled"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} at {{ $labels.upstream }} keeps failing. `sluiceway doctor --connect` may say why."

      - alert: SluicewayToolErrors
        expr: |
          (sum by (server) (increase(sluiceway_mcp_calls_total{outcome=~"error|timeout|rate_limited"}[5m])) >= 5)
            / sum by (server) (increase(sluiceway_mcp_calls_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to the MCP server {{ $labels.server }} fail."

      - alert: SluicewayAgentErrors
        expr: |
          (sum by (agent) (increase(sluiceway_a2a_calls_total{outcome=~"error|timeout|rate_limited"}[5m])) >= 5)
            / sum by (agent) (increase(sluiceway_a2a_calls_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to the agent {{ $labels.agent }} fail."

      - alert: SluicewayOwnErrors
        expr: |
          sum by (code) (
            increase(sluiceway_refusals_total{code=~"internal_error|store_unavailable|masking_failed"}[5m])
          ) >= 5
        labels: {severity: critical}
        annotations:
          summary: "The gateway is refusing requests with {{ $labels.code }}. Its log has the cause."

      - alert: SluicewayRunsLooping
        expr: |
          sum by (tenant, graph) (increase(sluiceway_runs_total{reason=~"hop_limit|turn_limit|loop_limit"}[15m])) >= 3
            or
          sum by (tenant) (increase(sluiceway_denials_total{rule=~"limits.run_calls|limits.run_depth"}[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Runs of {{ $labels.tenant }} keep hitting a limit on hops, turns, calls or depth."

  - name: sluiceway-upkeep
    rules:
      - alert: SluicewayEditRefused
        expr: sluiceway_chore_failing{chore=~"policies|config"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refused an edit to its {{ $labels.chore }}, which is not in force. Its log names the line."

      - alert: SluicewayChoreFailing
        expr: sluiceway_chore_failing{chore!~"policies|config"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.chore }} chore of {{ $labels.instance }} is failing."

      - alert: SluicewayRecorderLag
        expr: sluiceway_recorder_lag_seconds > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "DuckDB on {{ $labels.instance }} is {{ $value | humanizeDuration }} behind. Is the file open in another program?"

      - alert: SluicewayCapturesShed
        expr: sum by (tenant) (increase(sluiceway_captures_shed_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Content of {{ $labels.tenant }} could not be masked, and is not shown. Costs are not affected."
