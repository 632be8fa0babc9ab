-- For whoever lists the tables. columns.yaml describes the public ones.
COMMENT ON TABLE label_updates IS 'internal';
COMMENT ON VIEW latest_scores IS 'internal';
COMMENT ON TABLE ledger IS 'internal';
COMMENT ON TABLE ledger_hours IS 'internal';
COMMENT ON TABLE loading IS 'internal';
COMMENT ON TABLE message_places IS 'internal';
COMMENT ON TABLE purges IS 'internal';
COMMENT ON TABLE run_places IS 'internal';
COMMENT ON TABLE run_updates IS 'internal';
COMMENT ON VIEW run_stops IS 'internal';
COMMENT ON TABLE score_updates IS 'internal';
COMMENT ON TABLE sealed_captures IS 'internal';
COMMENT ON TABLE sealed_message_groups IS 'internal';
COMMENT ON TABLE sealed_messages IS 'internal';
COMMENT ON TABLE sealed_snapshots IS 'internal';
COMMENT ON TABLE step_attempts IS 'internal';
COMMENT ON TABLE summarised IS 'internal';
