-- Summaries for drawing graphs. Each call is in one row of one of them, so their sums are the ledger's,
-- less the runs by which the console scores a version, which are no traffic.
CREATE OR REPLACE MACRO is_traffic(run_id) AS NOT starts_with(run_id, 'eval.scoring_');

-- By the step that a call was made in, and the step before that one. A row with no `place` counts finished runs.
CREATE OR REPLACE MACRO graph_hours_of(low, high) AS TABLE
WITH taken AS MATERIALIZED (
    SELECT
        tenant, run_id, span_id, graph, graph_version AS version, started_at, seq, path, choice, status, attempt,
        array_to_string(path || [node], '/') AS place, kind IN ('node', 'handback') AND status <> 'waiting' AS is_visit,
        last_value(CASE WHEN is_visit THEN place END IGNORE NULLS) OVER earlier AS came_from,
        last_value(CASE WHEN is_visit THEN status = 'failed' END IGNORE NULLS) OVER earlier AS after_error
    FROM step_attempts WHERE seq >= low - 16384 AND seq < high AND graph IS NOT NULL AND is_traffic(run_id)
    WINDOW earlier AS (
        PARTITION BY hash(tenant, run_id, path, parent_span_id) ORDER BY started_at
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    )
), made AS MATERIALIZED (
    SELECT
        tenant, run_id, parent_span_id AS span_id, graph_name AS graph, graph_version AS version, started_at, agent, route,
        utc_offset_minutes, currency_of(currency) AS currency, (status >= 400)::INT AS failed_calls, cost_usd,
        charge_of(charge, cost_usd) AS charge
    FROM ledger WHERE seq >= low AND seq < high AND graph_name IS NOT NULL AND is_traffic(run_id)
), events AS (
    SELECT made.*, coalesce(place, route) AS place, came_from, after_error, 1 AS calls
    FROM made LEFT JOIN taken USING (tenant, run_id, span_id)
    UNION ALL BY NAME
    SELECT
        tenant, graph, version, started_at, place, came_from, after_error, (attempt = 1)::INT AS visits,
        (status = 'failed')::INT AS failures
    FROM taken WHERE seq >= low AND is_visit
    UNION ALL BY NAME
    SELECT tenant, graph, version, started_at, array_to_string(path || [choice], '/') AS place, 1 AS choices
    FROM taken WHERE seq >= low AND choice IS NOT NULL
    UNION ALL BY NAME
    SELECT tenant, graph, version, started_at, 1 AS visits, (status = 'failed')::INT AS failures
    FROM run_updates WHERE seq >= low AND seq < high AND graph IS NOT NULL AND status NOT IN ('running', 'waiting')
        AND is_traffic(run_id)
)
SELECT
    date_trunc('hour', started_at) AS hour,
    -- Only calls record their tenant's clock.
    date_trunc('hour', local_time(started_at, CASE WHEN calls = 1 THEN utc_offset_minutes ELSE usual END)) AS local_hour,
    tenant, graph, version, place, agent, came_from, after_error, currency, min(started_at) AS first_at,
    sum(choices)::BIGINT AS choices, sum(visits)::BIGINT AS visits, sum(failures)::BIGINT AS failures, count(calls) AS calls,
    sum(failed_calls)::BIGINT AS failed_calls, sum(cost_usd) AS cost_usd, sum(charge) AS charge
FROM events LEFT JOIN (SELECT tenant, max(utc_offset_minutes) AS usual FROM made GROUP BY tenant) USING (tenant)
GROUP BY ALL;
CREATE OR REPLACE TABLE graph_hours AS FROM graph_hours_of(0, 0);
COMMENT ON TABLE graph_hours IS 'internal';

-- All other calls, by their agent and the agent that passed it the work. That is the maker of the call which caused
-- this one, or failing that of the last to have ended. `came_from` is empty where the run began.
CREATE OR REPLACE MACRO app_hours_of(low, high) AS TABLE
WITH made AS MATERIALIZED (
    SELECT
        seq, tenant, key, hash(tenant, run_id) AS run, hash(call_id) AS call, hash(parent_id) AS parent, started_at,
        started_at + to_microseconds((duration_ms * 1000)::BIGINT + 1) AS ended_at,
        CASE WHEN inferred AND route IS NOT NULL THEN split_part(route, '/', -1) ELSE coalesce(agent, route, '(none)') END AS place,
        kind <> 'llm' OR (finish_reason = 'tool_call' AND hands_off IS NOT TRUE) AS goes_on, utc_offset_minutes,
        currency_of(currency) AS currency, status, cost_usd, charge_of(charge, cost_usd) AS charge
    FROM ledger WHERE seq >= low - 16384 AND seq < high AND graph_name IS NULL
), entered AS (
    SELECT made.*, CASE
        WHEN row_number() OVER own = 1 THEN coalesce(nullif(cause.place, made.place), nullif(last.place, made.place), '')
        WHEN cause.place <> made.place AND row_number() OVER caused = 1 THEN cause.place
        WHEN cause.place IS NULL AND lag(made.goes_on) OVER own IS NOT TRUE THEN nullif(last.place, made.place)
    END AS source
    FROM made ASOF LEFT JOIN (SELECT run, ended_at, place FROM made) AS last
        ON made.run = last.run AND made.started_at >= last.ended_at
    LEFT JOIN made AS cause ON cause.call = made.parent AND cause.run = made.run
    WINDOW own AS (PARTITION BY made.run, made.place ORDER BY made.started_at, made.seq),
        caused AS (PARTITION BY made.parent, made.place ORDER BY made.started_at, made.seq)
)
SELECT
    date_trunc('hour', started_at) AS hour, date_trunc('hour', local_time(started_at, utc_offset_minutes)) AS local_hour,
    tenant, coalesce(key, '(none)') AS key, place, came_from, currency, min(started_at) AS first_at, count(source) AS visits,
    count(*) AS calls, count(*) FILTER (status >= 400) AS failed_calls, sum(cost_usd) AS cost_usd, sum(charge) AS charge
FROM (
    SELECT *, last_value(source IGNORE NULLS) OVER (PARTITION BY run, place ORDER BY started_at, seq) AS came_from FROM entered
)
WHERE seq >= low GROUP BY ALL;
CREATE OR REPLACE TABLE app_hours AS FROM app_hours_of(0, 0);
COMMENT ON TABLE app_hours IS 'internal';
