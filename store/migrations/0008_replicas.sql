-- Each limited tenant's last minute, and each process's calls in flight, as JSON. Only PostgreSQL uses it.
CREATE TABLE traffic (tenant TEXT PRIMARY KEY, counts $bytes NOT NULL);
