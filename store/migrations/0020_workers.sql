-- What workers and replicas have lately told each other of the upstreams.
CREATE TABLE broadcasts (
    seq $serial,
    process TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    sealed $bytes NOT NULL
);

CREATE TABLE failed_sign_ins (
    address TEXT NOT NULL,  -- a keyed digest
    at DOUBLE PRECISION NOT NULL
);
CREATE INDEX failed_sign_ins_by_address ON failed_sign_ins (address);
CREATE INDEX failed_sign_ins_by_time ON failed_sign_ins (at);
