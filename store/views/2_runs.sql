-- A run is a graph's, or else any calls that share a run id. The route of the latter is its route
-- tags in order, or its agents where it has none, with repeats in a row merged.
CREATE OR REPLACE VIEW runs AS
WITH latest AS (
    SELECT * FROM run_updates WHERE seq IN (SELECT max(seq) FROM run_updates GROUP BY tenant, run_id)
), totals AS (
    SELECT
        tenant, run_id, count(*) AS calls, sum(cost_usd) AS cost_usd, any_value(user_id) AS user_id,
        bool_or(inferred) AS inferred, arg_max(status, seq) AS last_status, min(started_at) AS started_at,
        max(started_at + to_microseconds((duration_ms * 1000)::BIGINT)) AS updated_at
    FROM ledger GROUP BY tenant, run_id
), hops AS (
    SELECT tenant, run_id, coalesce(
        list(route ORDER BY started_at) FILTER (route IS NOT NULL),
        list(agent ORDER BY started_at) FILTER (agent IS NOT NULL)
    ) AS names
    FROM ledger ANTI JOIN run_updates USING (tenant, run_id)
    WHERE route IS NOT NULL OR agent IS NOT NULL
    GROUP BY tenant, run_id
)
SELECT
    run_id, tenant, graph, version,
    coalesce(status, if(last_status < 400, 'done', 'failed')) AS status,
    coalesce(route, list_filter(names, lambda name, i: i = 1 OR name <> names[i - 1]), []) AS route,
    if(calls IS NULL, 0, cost_usd) AS cost_usd, input_digest, coalesce(calls, 0) AS calls, reason,
    coalesce(latest.user_id, totals.user_id) AS user_id,
    coalesce(latest.inferred, totals.inferred) AS inferred,
    least(latest.started_at, totals.started_at) AS started_at,
    greatest(latest.updated_at, totals.updated_at) AS updated_at
FROM latest FULL JOIN totals USING (tenant, run_id) LEFT JOIN hops USING (tenant, run_id);

CREATE OR REPLACE VIEW steps AS
SELECT run_id, tenant, step_id, step_attempts.* EXCLUDE (run_id, tenant, step_id, recorded_at), body AS snapshot
FROM step_attempts LEFT JOIN snapshots USING (tenant, run_id, step_id);
