"""Proving a change: running a labelled set, comparing two versions, and replaying recorded runs."""
