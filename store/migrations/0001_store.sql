-- Times are seconds since the Unix epoch. In user_id, '' stands for no end user.

CREATE TABLE installation (id TEXT NOT NULL);

-- Each tenant's random key, wrapped by the master secret. The tenant '' is the gateway itself.
CREATE TABLE tenant_keys (tenant TEXT PRIMARY KEY, wrapped $bytes NOT NULL);

CREATE TABLE processes (id TEXT PRIMARY KEY, seen_at DOUBLE PRECISION NOT NULL);

-- The ledger and every other record, as JSON in the order written. DuckDB is a copy of this table.
CREATE TABLE records (
    seq $serial,
    kind TEXT NOT NULL,
    tenant TEXT NOT NULL,
    user_id TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    once TEXT,  -- where set, a second record with the same value is dropped
    body $bytes NOT NULL
);
CREATE UNIQUE INDEX records_once ON records (tenant, user_id, once) WHERE once IS NOT NULL;
CREATE INDEX records_erasable ON records (tenant, at) WHERE kind <> 'ledger';
CREATE INDEX records_purges ON records (seq) WHERE kind = 'purges';
