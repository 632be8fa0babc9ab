-- The calls to agents whose tasks have ended, kept until their run tokens would have expired anyway.
CREATE TABLE ended_tokens (
    call_id TEXT PRIMARY KEY,
    ended_at DOUBLE PRECISION NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL
);
CREATE INDEX ended_tokens_expiry ON ended_tokens (expires_at);
