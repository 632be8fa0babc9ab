-- Values that a run or thread has shown to be PII, sealed.
CREATE TABLE vault (
    tenant TEXT NOT NULL,
    place TEXT NOT NULL,  -- a keyed digest of the run or thread
    owner TEXT NOT NULL,  -- a keyed digest of the key and end user that may have it back, or '' for nobody
    digest TEXT NOT NULL,  -- of the placeholder, which anyone who guesses a value can get from a provider
    user_id TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    sealed $bytes NOT NULL,
    PRIMARY KEY (tenant, place, owner, digest)
);
CREATE INDEX vault_erasable ON vault (tenant, at);
