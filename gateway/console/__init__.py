"""The built-in console."""
