-- The one definition of waste. A call is marked for what it and the records before it show, and a mark's `seq` is
-- that of the record which showed it. So a mark never changes, and Prometheus can count each once. Only a round
-- that may yet turn out to be a poll has a `seq` still to come. A call is compared with the 65,536 records before it.
CREATE OR REPLACE MACRO waste_marks_of(low, high) AS TABLE
WITH seen AS MATERIALIZED (
    SELECT
        seq, request_digest, exchange_digest, opening_digest, hands_off, kind = 'llm' AS is_model,
        hash(tenant, run_id) AS run, hash(agent) AS agent, graph_name IS NOT NULL AS in_graph, hash(tenant, user_id, key) AS sender,
        hash(tenant, user_id, thread, agent, model, opening_digest) AS conversation,
        user_id IS NOT NULL AND NOT starts_with(run_id, 'eval.') AS is_personal,
        status < 400 AND coalesce(error, 'tool_error') = 'tool_error' AS is_answered, cost_usd > 0 AS is_paid,
        epoch(started_at) AS began, began + duration_ms / 1000 AS ended,
        input_tokens, cached_tokens, cache_write_tokens, history_tokens
    FROM ledger WHERE seq >= low - 65536 AND seq < high AND request_digest IS NOT NULL
), answered AS NOT MATERIALIZED (
    FROM seen WHERE is_answered
), resent AS (
    -- Each IN spares the windows the calls that cannot be marked, which are nearly all.
    FROM seen WHERE request_digest IN (SELECT request_digest FROM seen GROUP BY ALL HAVING count(*) > 1)
), retries AS (
    SELECT seq AS call, min(seq) OVER later AS again FROM resent
    WINDOW later AS (
        -- An app that names no run begins a new one with each try.
        PARTITION BY CASE WHEN in_graph THEN run ELSE sender END, request_digest
        ORDER BY began RANGE BETWEEN CURRENT ROW AND ended - began + 60 FOLLOWING EXCLUDE GROUP
    )
    QUALIFY NOT is_answered AND again IS NOT NULL
), repeats AS (
    SELECT seq AS call, is_model FROM resent WHERE is_answered AND (is_model OR is_paid)
    WINDOW same AS (
        PARTITION BY
            CASE WHEN is_personal THEN sender ELSE run END, request_digest,
            CASE WHEN is_model THEN input_tokens ELSE exchange_digest END
        ORDER BY seq
    )
    QUALIFY lag(ended) OVER same <= began AND (lag(run) OVER same = run OR began - lag(ended) OVER same < 60)
), rounds AS (
    -- Each call that repeats an exchange, with the agent's next new one. If that brings a new result, it was a poll.
    SELECT
        seq AS call, began, lead(CASE WHEN is_new THEN seq END IGNORE NULLS) OVER turns AS next_new,
        lead(CASE WHEN is_new THEN has_new_result END IGNORE NULLS) OVER turns AS was_poll,
        max(seq) FILTER (last_time IS NULL) OVER turns < last_time AS is_loop,
        run, agent, max(seq) FILTER (is_new) OVER turns AS last_new
    FROM (
        SELECT
            seq, run, agent, began, lag(seq) OVER same IS NULL AS is_new,
            CASE WHEN lag(ended) OVER same <= began THEN lag(seq) OVER same END AS last_time,
            -- A model is shown a result that it has not seen, or a tool is asked what it was asked before.
            is_model = (lag(seq) OVER alike IS NULL) AS has_new_result
        FROM answered WHERE run IN (
            SELECT run FROM answered GROUP BY run, exchange_digest
            HAVING count(*) > 2 OR count(*) FILTER (is_paid AND NOT is_model) > 1
        )
        WINDOW same AS (PARTITION BY run, agent, exchange_digest ORDER BY seq), alike AS (
            PARTITION BY run, agent, CASE WHEN is_model THEN exchange_digest >> 16 ELSE request_digest END ORDER BY seq
        )
    )
    WINDOW turns AS (PARTITION BY run, agent ORDER BY seq)
    QUALIFY NOT is_new
), verdicts AS (
    -- A run that is cut off never shows how it would have ended, so the wait has a limit. So has a poll: from its
    -- 20th repeat it is a loop however it ends, since an alert must not wait for an agent that is stuck.
    SELECT
        call, is_loop,
        least(
            next_new, call + 32768, CASE WHEN first_seq > call THEN first_seq END,
            CASE WHEN count(*) OVER stretch >= 20 THEN greatest(call, nth_value(call, 20) OVER stretch) END
        ) AS shown,
        coalesce(was_poll AND shown = next_new, false) AS is_poll
    FROM rounds ASOF LEFT JOIN (
        SELECT floor(began / 600) * 600 AS since, min(min(seq)) OVER (ORDER BY since DESC) AS first_seq
        FROM seen GROUP BY since
    ) ON began + 3600 <= since
    WINDOW stretch AS (
        PARTITION BY run, agent, last_new ORDER BY call ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING
    )
), cache_misses AS (
    SELECT
        seq AS call,
        least(max(cached_tokens + cache_write_tokens) OVER lately, lag(input_tokens) OVER turns) - cached_tokens AS lost
    FROM answered WHERE conversation IN (
        SELECT conversation FROM answered GROUP BY ALL
        HAVING max(cached_tokens + cache_write_tokens) > 2 * min(cached_tokens) FILTER (history_tokens > 0)
    )
    WINDOW turns AS (PARTITION BY conversation ORDER BY seq), lately AS (
        PARTITION BY conversation ORDER BY ended RANGE BETWEEN 300 PRECEDING AND CURRENT ROW EXCLUDE GROUP
    )
    QUALIFY lost > cached_tokens AND count(*) OVER lately > 0 AND history_tokens > 0
        AND input_tokens >= lag(input_tokens) OVER turns AND lag(ended) OVER turns <= began
), hand_backs AS (
    SELECT seq AS call, lead(seq) OVER turns AS shown
    FROM answered WHERE is_model AND run IN (SELECT run FROM seen WHERE hands_off GROUP BY ALL HAVING count(*) > 1)
    WINDOW turns AS (PARTITION BY run ORDER BY seq)
    QUALIFY hands_off AND lag(hands_off) OVER turns AND lead(agent) OVER turns = lag(agent) OVER turns
        AND agent NOT IN (lag(agent) OVER turns, first_value(agent) OVER turns)
    UNION ALL
    SELECT ledger.seq, step.seq
    FROM ledger JOIN step_attempts AS step
        ON ledger.parent_span_id = step.span_id AND ledger.run_id = step.run_id AND ledger.tenant = step.tenant
    WHERE step.kind = 'handback' AND step.seq >= low - 65536 AND step.seq < high
        AND ledger.seq >= low - 65536 AND ledger.seq < high AND ledger.kind = 'llm' AND ledger.status < 400 AND ledger.error IS NULL
), marks AS (
    -- A call takes its first mark. Only a lost cache hit leaves some of its cost for a later one.
    FROM (
        SELECT call, greatest(call, again) AS shown, 'retry' AS kind, 1 AS rank FROM retries
        UNION ALL BY NAME SELECT call, call AS shown, 'repeat' AS kind, 1 AS rank FROM repeats WHERE is_model
        UNION ALL BY NAME SELECT call, shown, 'loop' AS kind, 2 AS rank FROM verdicts WHERE is_loop AND NOT is_poll
        UNION ALL BY NAME SELECT call, coalesce(shown, call) AS shown, 'repeat' AS kind, 3 AS rank
            FROM repeats LEFT JOIN verdicts USING (call) WHERE NOT is_model AND is_poll IS NOT true
        UNION ALL BY NAME SELECT call, call AS shown, 'cache_miss' AS kind, 4 AS rank, lost FROM cache_misses
        UNION ALL BY NAME SELECT call, min(shown) AS shown, 'hand_back' AS kind, 5 AS rank FROM hand_backs GROUP BY call
    )
    WINDOW same AS (PARTITION BY call)
    QUALIFY max(shown) OVER same >= low
        AND CASE
            WHEN kind = 'cache_miss' THEN min(rank) OVER same > 1
            ELSE rank = arg_min(rank, shown * 8 + rank) FILTER (kind <> 'cache_miss') OVER same
        END
), priced AS (
    SELECT
        tenant, run_id, call_id, marks.kind, agent, route, model, started_at, shown AS seq,
        local_time(started_at, utc_offset_minutes) AS local_started_at, currency_of(currency) AS currency,
        cost_usd AS whole_cost, charge_of(charge, cost_usd) AS whole_charge,
        least(1, coalesce(max(lost) OVER (PARTITION BY call) * cache_discount / 1e6 / nullif(cost_usd, 0), 0)) AS share,
        least(whole_cost, (whole_cost * share)::DECIMAL(18, 12)) AS lost_cost,
        least(whole_charge, (whole_charge * share)::DECIMAL(38, 12)) AS lost_charge
    FROM ledger JOIN marks ON ledger.seq = call WHERE ledger.seq >= low - 65536 AND ledger.seq < high
)
SELECT
    tenant, run_id, call_id, kind, agent, route, model, started_at, local_started_at,
    (CASE WHEN kind = 'cache_miss' THEN lost_cost ELSE whole_cost - lost_cost END)::DECIMAL(18, 12) AS cost_usd,
    CASE WHEN kind = 'cache_miss' THEN lost_charge ELSE whole_charge - lost_charge END AS charge, currency, seq
FROM priced WHERE seq >= low AND seq < high AND (kind <> 'cache_miss' OR share > 0);
CREATE OR REPLACE TABLE waste_marks AS FROM waste_marks_of(0, 0);
COMMENT ON TABLE waste_marks IS 'internal';

CREATE OR REPLACE VIEW waste AS
SELECT * EXCLUDE (seq) FROM (FROM waste_marks UNION ALL FROM waste_marks_of((FROM summarised), 1::BIGINT << 62));
