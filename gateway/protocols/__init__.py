"""Adapters that say where the text, the ids and the usage sit in each protocol."""
