"""Graphs dressed as models: reading a client's conversation, and wording a run's reply."""
