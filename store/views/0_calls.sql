-- A call of a tenant without `billing` is charged at cost, by the clock of UTC.
CREATE OR REPLACE MACRO charge_of(charge, cost_usd) AS coalesce(charge, cost_usd);
CREATE OR REPLACE MACRO currency_of(currency) AS coalesce(currency, 'USD');
CREATE OR REPLACE MACRO local_time(moment, minutes) AS moment + to_minutes(coalesce(minutes, 0));

CREATE OR REPLACE VIEW calls AS
SELECT
    call_id, run_id, parent_id, tenant,
    * EXCLUDE (call_id, run_id, parent_id, tenant, seq, recorded_at, charge, currency, utc_offset_minutes,
        graph_name, graph_version, request_digest, exchange_digest, opening_digest, hands_off, cache_discount),
    charge_of(charge, cost_usd) AS charge, currency_of(currency) AS currency,
    local_time(started_at, utc_offset_minutes) AS local_started_at
FROM ledger;
