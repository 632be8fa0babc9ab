-- Erasure deletes from every table that has the columns tenant and user_id, apart from the ledger's.
-- Retention deletes from those that also have the column at. Names that callers choose are stored
-- as keyed digests, and sealed where they must be read back.

CREATE TABLE end_users (
    tenant TEXT NOT NULL,
    digest TEXT NOT NULL,
    user_id TEXT NOT NULL,
    name $bytes NOT NULL,
    PRIMARY KEY (tenant, digest)
);
CREATE UNIQUE INDEX end_users_by_id ON end_users (tenant, user_id);

CREATE TABLE owners (
    digest TEXT NOT NULL,
    tenant TEXT NOT NULL,
    user_id TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    detail $bytes NOT NULL,
    PRIMARY KEY (digest, tenant)
);

CREATE TABLE state (
    tenant TEXT NOT NULL,
    namespace TEXT NOT NULL,
    user_id TEXT NOT NULL,
    digest TEXT NOT NULL,
    name $bytes NOT NULL,
    version BIGINT NOT NULL,
    size BIGINT NOT NULL,
    expires_at DOUBLE PRECISION,
    value $bytes NOT NULL,
    PRIMARY KEY (tenant, namespace, user_id, digest)
);
CREATE INDEX state_expiry ON state (expires_at) WHERE expires_at IS NOT NULL;

-- Versions come from one counter per tenant, so a key that is deleted and made again repeats none.
CREATE TABLE state_totals (tenant TEXT PRIMARY KEY, size BIGINT NOT NULL, version BIGINT NOT NULL);

CREATE TABLE audit_head (number BIGINT NOT NULL, mac TEXT NOT NULL, seal TEXT NOT NULL);
CREATE INDEX records_audit ON records (seq) WHERE kind = 'audit';

-- The policy that each tenant last ran under, so that an edit made while stopped is audited too.
CREATE TABLE policy_versions (tenant TEXT PRIMARY KEY, version TEXT NOT NULL);
