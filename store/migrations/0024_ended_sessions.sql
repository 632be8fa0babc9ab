-- Console sessions that were signed out of, until their cookies expire.
CREATE TABLE ended_sessions (
    id TEXT PRIMARY KEY,  -- a digest of the session's CSRF token
    expires_at DOUBLE PRECISION NOT NULL
);
