"""Record types, the transactional database, DuckDB and sealing."""
