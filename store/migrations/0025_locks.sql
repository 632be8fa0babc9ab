-- Locks that replicas hold across several transactions.
CREATE TABLE locks (
    name TEXT PRIMARY KEY,
    expires_at DOUBLE PRECISION NOT NULL
);
