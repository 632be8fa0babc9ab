-- The values of a run or a thread are numbered as they commit, so that a call reads only the new ones.
-- A conversation's turns are read whole, and have no number.
ALTER TABLE vault ADD COLUMN seq BIGINT;
UPDATE vault SET seq = 0;
CREATE INDEX vault_in_order ON vault (tenant, place, seq) WHERE seq IS NOT NULL;
