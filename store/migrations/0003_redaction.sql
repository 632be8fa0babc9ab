-- Values that a run or thread has shown to be PII, sealed.
CREATE TABLE vault (
    tenant TEXT NOT NULL,
    place TEXT NOT NULL,  -- a keyed digest of the run or thread
    owner TEXT NOT NULL,  -- a keyed digest of the key and end user that may have it back, or '' for nobody
    placeholder TEXT NOT NULL,
    user_id TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    sealed $bytes NOT NULL,
    PRIMARY KEY (tenant, place, owner, placeholder)
);
CREATE INDEX vault_erasable ON vault (tenant, at);
