-- A run's latest label from a person, and beside it the latest that a model proposed.
CREATE OR REPLACE VIEW labels AS
SELECT run_id, tenant, expected, source, source = 'model' AS by_model, labelled_at
FROM label_updates
WHERE expected IS NOT NULL  -- else it was removed
    AND seq IN (SELECT max(seq) FROM label_updates GROUP BY tenant, run_id, source = 'model');

CREATE OR REPLACE VIEW latest_scores AS
FROM score_updates WHERE seq IN (SELECT max(seq) FROM score_updates GROUP BY tenant, run_id);

CREATE OR REPLACE VIEW scores AS
SELECT
    run_id, tenant, latest_scores.user_id, score, unsealed(tenant, said.seq) ->> '$' AS comment,
    graph, version, route, agents, scored_at
FROM latest_scores
LEFT JOIN (SELECT tenant, run_id, step_id AS comment_id, seq FROM sealed_snapshots) AS said USING (tenant, run_id, comment_id);
