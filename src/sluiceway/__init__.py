"""A governance and observability gateway for multi-agent systems."""
