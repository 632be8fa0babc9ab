-- Money is in whole picodollars (1e-12 USD).

-- What was spent and is held in each scope (the tenant, an agent, an end user, a run) and period.
CREATE TABLE spend (
    tenant TEXT NOT NULL,
    scope TEXT NOT NULL,
    period TEXT NOT NULL,
    spent $sum NOT NULL,
    held $sum NOT NULL,
    calls BIGINT NOT NULL,
    touched_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (tenant, scope, period)
);

-- Calls in flight. `entry` is what the ledger gets if the call's process dies or its deadline passes.
CREATE TABLE open_calls (
    call_id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    process TEXT,  -- NULL while a provider works on the call in the background
    deadline DOUBLE PRECISION NOT NULL,
    entry $bytes NOT NULL
);

-- The last record that some process has added to its Prometheus cost counters. One row.
CREATE TABLE metrics_position (seq BIGINT NOT NULL);
INSERT INTO metrics_position VALUES (0);
