"""`doctor`: checking a set-up without changing it."""
