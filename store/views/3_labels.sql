-- A run's latest label from a person, and beside it the latest that a model proposed.
CREATE OR REPLACE VIEW labels AS
SELECT run_id, tenant, expected, source, source = 'model' AS by_model, labelled_at
FROM label_updates
WHERE seq IN (SELECT max(seq) FROM label_updates GROUP BY tenant, run_id, source = 'model');
