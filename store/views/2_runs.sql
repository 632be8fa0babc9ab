CREATE OR REPLACE MACRO turn_digest(context_digest, input_digest) AS
CASE WHEN context_digest IS NULL THEN input_digest ELSE left(sha256(context_digest || input_digest), 32) END;

-- A stream that ends with an error keeps its 200.
CREATE OR REPLACE MACRO call_failed(status, error) AS status >= 400 OR error IS NOT NULL;

-- A call that is refused or held makes no row in the ledger, so only the audit log shows what stopped a run.
-- Being refused some state, or somebody else's approval, stops nothing.
-- A call that is approved after the app has stopped waiting is not made until the app asks for it again.
-- A run that waits for an earlier run's approval has a `shared_` copy of each of its events.
CREATE OR REPLACE VIEW run_stops AS
SELECT
    tenant, run_id, user_id, seq, happened_at, subject,
    CASE WHEN action = 'approval_requested' THEN 1 WHEN action = 'denied' THEN 0 ELSE -1 END AS opens,
    CASE
        WHEN action IN ('rejected', 'expired') THEN 'approval_' || action
        WHEN action = 'approved' AND NOT bool_or(action IN ('approval_released', 'approval_used'))
            OVER (PARTITION BY tenant, run_id, user_id, subject) THEN 'approval_unused'
        WHEN action <> 'denied' THEN NULL
        WHEN regexp_full_match(subject, '[a-z]+(_[a-z]+)+') THEN subject
        ELSE 'permission_denied'
    END AS refusal
FROM (SELECT * REPLACE (regexp_replace(action, '^shared_', '') AS action) FROM audit)
WHERE (action IN ('denied', 'approved', 'rejected', 'expired') OR starts_with(action, 'approval_'))
    AND NOT regexp_matches(coalesce(rule, ''), '(^|\.)state\.|^keys\.approver$')
QUALIFY action NOT IN ('approval_released', 'approval_used');

-- A run is a graph's, or else any calls that share a run id. Unless a route was recorded for the latter,
-- that is the A2A agents that it called, or else its route tags, or else its agent tags, in order and with
-- repeats in a row merged.
-- DuckDB 1 cannot read a stored view that calls `if`.
CREATE OR REPLACE VIEW runs AS
WITH events AS (
    SELECT
        tenant, run_id, NULL::BIGINT AS update_seq, user_id, thread, inferred, cost_usd, duration_ms, started_at,
        started_at + to_microseconds((duration_ms * 1000)::BIGINT) AS updated_at,
        seq * 2 + call_failed(status, error)::INT AS outcome,  -- its maximum is odd if the last call failed
        charge_of(charge, cost_usd) AS charge, currency_of(currency) AS currency
    FROM ledger
    UNION ALL
    SELECT tenant, run_id, seq, user_id, thread, inferred, NULL, NULL, started_at, updated_at, NULL, NULL, NULL
    FROM run_updates
), totals AS (
    SELECT
        tenant, run_id, max(update_seq) AS update_seq, count(outcome) AS calls, count(cost_usd) AS priced,
        sum(cost_usd) AS cost_usd, sum(duration_ms) AS in_calls_ms, any_value(user_id) AS user_id,
        bool_or(inferred) AS inferred, max(outcome) AS outcome, min(started_at) AS started_at,
        max(started_at) FILTER (outcome IS NOT NULL) AS last_call_at,
        max(updated_at) AS updated_at, min(thread) AS thread, sum(charge) AS charge,
        CASE WHEN min(currency) = max(currency) THEN min(currency) END AS currency
    FROM events GROUP BY tenant, run_id
), stops AS (
    SELECT
        tenant, run_id, sum(opens) > 0 AS is_held, arg_max(refusal, seq) AS refusal,
        max(happened_at) FILTER (refusal IS NOT NULL) AS refused_at
    FROM run_stops GROUP BY tenant, run_id
), tagged AS (
    SELECT tenant, run_id, list(hop) AS hops
    FROM (
        SELECT tenant, run_id, {
            began: started_at, route: route, agent: agent,
            called: CASE
                WHEN kind = 'a2a' AND endpoint LIKE 'Send%' AND ends_with('/' || route, '/' || alias) THEN alias
            END
        } AS hop
        FROM ledger ANTI JOIN (FROM run_updates WHERE graph IS NOT NULL OR route <> []) USING (tenant, run_id)
        WHERE route IS NOT NULL OR (agent IS NOT NULL AND NOT inferred)
    )
    GROUP BY tenant, run_id
), tagged_routes AS (
    SELECT tenant, run_id, list_filter(names, lambda name, i: i = 1 OR name <> names[i - 1]) AS tags
    FROM (
        SELECT
            tenant, run_id,
            CASE WHEN called <> [] THEN called WHEN routes <> [] THEN routes ELSE [hop.agent FOR hop IN hops] END AS names
        FROM (
            SELECT
                tenant, run_id, hops, [hop.route FOR hop IN hops IF hop.route IS NOT NULL] AS routes,
                [hop.called FOR hop IN hops IF hop.called IS NOT NULL] AS called
            FROM (SELECT * REPLACE (list_sort(hops) AS hops) FROM tagged)
        )
    )
)
SELECT
    totals.run_id, totals.tenant, graph, version,
    CASE
        WHEN graph IS NOT NULL THEN status
        WHEN is_held THEN 'waiting'
        WHEN outcome % 2 = 1 OR refused_at >= coalesce(last_call_at, refused_at) THEN 'failed'
        ELSE coalesce(status, 'done')
    END AS status,
    CASE WHEN route_unknown THEN NULL ELSE coalesce(tags, route, []) END AS route,
    CASE WHEN calls = 0 THEN 0 ELSE cost_usd END AS cost_usd, input_digest, calls,
    calls - priced AS unpriced_calls,
    CASE
        WHEN graph IS NOT NULL OR reason IS NOT NULL THEN reason
        WHEN is_held THEN 'approval_required'
        WHEN refused_at >= coalesce(last_call_at, refused_at) THEN refusal
    END AS reason,
    totals.user_id, totals.inferred, totals.started_at, totals.updated_at,
    -- Neither a wait for approval nor calls that overlap add to it.
    least(coalesce(in_calls_ms, 0), epoch(totals.updated_at - totals.started_at) * 1000) AS duration_ms,
    coalesce(run_updates.thread, totals.thread) AS thread, context_digest, starts_with(totals.run_id, 'eval.') AS is_eval,
    coalesce(branches, []) AS branches,
    CASE WHEN calls = 0 THEN 0 WHEN currency IS NOT NULL THEN charge END AS charge, currency
FROM totals
LEFT JOIN run_updates ON seq = update_seq
LEFT JOIN stops ON stops.tenant = totals.tenant AND stops.run_id = totals.run_id
LEFT JOIN tagged_routes ON tagged_routes.tenant = totals.tenant AND tagged_routes.run_id = totals.run_id;

CREATE OR REPLACE VIEW steps AS
SELECT
    run_id, tenant, step_id, step_attempts.* EXCLUDE (run_id, tenant, step_id, recorded_at, graph_version),
    unsealed(tenant, sealed_snapshots.seq) AS snapshot
FROM step_attempts LEFT JOIN sealed_snapshots USING (tenant, run_id, step_id);
