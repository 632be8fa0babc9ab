"""What each type of PII looks like. Only patterns live here, so importing them does not load Presidio."""
