-- One row for each time that a graph is started. id equals run_id for the first graph in a run.
CREATE TABLE graph_runs (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    run_id TEXT NOT NULL,
    user_id TEXT NOT NULL,
    graph TEXT NOT NULL,
    version TEXT NOT NULL,
    status TEXT NOT NULL,
    reason TEXT,
    owner TEXT NOT NULL,
    epoch BIGINT NOT NULL,  -- grows with each change of owner or status, and each write checks it
    thread TEXT,
    turn BIGINT NOT NULL,
    idempotency TEXT,
    request TEXT NOT NULL,  -- a digest of who asked for what, by which a retry is known
    input_digest TEXT NOT NULL,
    route TEXT NOT NULL,
    started_at DOUBLE PRECISION NOT NULL,
    updated_at DOUBLE PRECISION NOT NULL,
    start $bytes NOT NULL,
    outcome $bytes,
    PRIMARY KEY (tenant, id)
);
CREATE INDEX graph_runs_together ON graph_runs (tenant, run_id);
CREATE INDEX graph_runs_requests ON graph_runs (tenant, request, started_at);
CREATE INDEX graph_runs_running ON graph_runs (owner) WHERE status = 'running';
CREATE UNIQUE INDEX graph_runs_turns ON graph_runs (tenant, thread, turn) WHERE thread IS NOT NULL;
CREATE UNIQUE INDEX graph_runs_once ON graph_runs (tenant, idempotency) WHERE idempotency IS NOT NULL;

-- Checkpoints and finished calls, in the order written. A checkpoint holds only what its step wrote.
CREATE TABLE graph_journal (
    tenant TEXT NOT NULL,
    run TEXT NOT NULL,
    seq BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    entries $bytes NOT NULL,
    PRIMARY KEY (tenant, run, seq)
);

CREATE TABLE graph_approvals (
    tenant TEXT NOT NULL,
    run TEXT NOT NULL,
    id TEXT NOT NULL,
    user_id TEXT NOT NULL,
    graph TEXT NOT NULL,
    status TEXT NOT NULL,
    position BIGINT NOT NULL,
    asked_at DOUBLE PRECISION NOT NULL,
    expires_at DOUBLE PRECISION,
    notify_at DOUBLE PRECISION,  -- when the webhook is next due
    request $bytes NOT NULL,
    answer $bytes,
    PRIMARY KEY (tenant, run, id)
);
CREATE INDEX graph_approvals_pending ON graph_approvals (tenant, asked_at) WHERE status = 'pending';
CREATE INDEX graph_approvals_expiry ON graph_approvals (expires_at) WHERE status = 'pending';
CREATE INDEX graph_approvals_notices ON graph_approvals (notify_at) WHERE status = 'pending';
