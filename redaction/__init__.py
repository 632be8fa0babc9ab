"""Detecting, masking and restoring PII."""
