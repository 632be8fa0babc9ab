"""What is recorded. Each record type becomes a DuckDB table with a column for each field."""
