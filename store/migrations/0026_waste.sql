-- How far waste has been counted for Prometheus, as `seq` says for costs.
ALTER TABLE metrics_position ADD COLUMN waste_seq BIGINT NOT NULL DEFAULT 0;
