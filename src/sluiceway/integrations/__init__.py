"""Helpers that connect other libraries to a gateway. Each imports its library, and nothing else does."""
