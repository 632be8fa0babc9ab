-- Summaries that keep the console quick without an index. Records are summarised a part at a time, once the
-- part is complete, and readers take what lies past `summarised` from the records themselves.
CREATE OR REPLACE MACRO part_of(seq) AS (seq >> 18);
CREATE OR REPLACE MACRO start_of(part) AS (part::BIGINT << 18);
CREATE OR REPLACE TABLE summarised AS SELECT 0::BIGINT AS before_seq;

CREATE OR REPLACE MACRO ledger_hours_of(low, high) AS TABLE
SELECT
    date_trunc('hour', started_at) AS hour,
    date_trunc('hour', local_time(started_at, utc_offset_minutes)) AS local_hour,
    tenant, agent, route, model, currency_of(ledger.currency) AS currency, count(*) AS calls,
    count(*) FILTER (status >= 400) AS failed_calls, sum(input_tokens) AS input_tokens,
    sum(cached_tokens) AS cached_tokens, sum(output_tokens) AS output_tokens,
    sum(cost_usd) AS cost_usd, sum(cache_savings_usd) AS cache_savings_usd, sum(charge_of(charge, cost_usd)) AS charge,
    count(*) FILTER (usage_source = 'estimated') AS estimated_calls,
    count(*) FILTER (cost_usd IS NULL AND input_tokens > 0) AS unpriced_calls
FROM ledger WHERE seq >= low AND seq < high GROUP BY ALL;
CREATE OR REPLACE TABLE ledger_hours AS FROM ledger_hours_of(0, 0);

-- Where in the file a run's records lie, and a message. Numbers are far quicker to search than ids.
CREATE OR REPLACE MACRO run_key(run_id) AS md5_number_lower(run_id);
CREATE OR REPLACE MACRO run_places_of(low, high) AS TABLE
SELECT
    run_key(run_id) AS key, tenant, min(seq) AS first_seq, max(seq) AS last_seq, min(started_at) AS started_at,
    max(seq) FILTER (status IS NOT NULL) AS update_seq, arg_max(status IN ('running', 'waiting'), seq) AS is_open,
    -- By these, an end user's runs are grouped into threads.
    run_id AS run, min(user_id) AS user_id, min(thread) AS thread, run_key(min(context_digest)) AS context_key,
    run_key(turn_digest(min(context_digest), min(input_digest))) AS turn_key
FROM (
    FROM (
        SELECT tenant, run_id, seq, started_at, status, user_id, thread, context_digest, input_digest
        FROM run_updates
        UNION ALL BY NAME SELECT tenant, run_id, seq, started_at, user_id, thread FROM ledger
        UNION ALL BY NAME SELECT tenant, run_id, seq FROM step_attempts
        UNION ALL BY NAME SELECT tenant, run_id, seq FROM sealed_snapshots
        UNION ALL BY NAME SELECT tenant, run_id, seq FROM sealed_captures
        UNION ALL BY NAME SELECT tenant, run_id, seq FROM score_updates
        UNION ALL BY NAME SELECT tenant, run_id, seq FROM audit WHERE run_id IS NOT NULL
    ) WHERE seq >= low AND seq < high
)
GROUP BY part_of(seq), tenant, run_id;
CREATE OR REPLACE TABLE run_places AS FROM run_places_of(0, 0);

CREATE OR REPLACE MACRO message_key(digest) AS (md5_number_lower(digest) >> 32)::UINTEGER;
CREATE OR REPLACE MACRO message_places_of(low, high) AS TABLE
SELECT message_key(digest) AS key, seq FROM sealed_messages WHERE seq >= low AND seq < high;
CREATE OR REPLACE TABLE message_places AS FROM message_places_of(0, 0);
