"""Reaching providers and agents: the client, credentials and retries. Also the other workers."""
