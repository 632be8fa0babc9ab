"""What several gateways on one PostgreSQL need: shared limits, and Temporal."""
