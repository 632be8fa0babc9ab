"""Prometheus metrics, OpenTelemetry spans and structured logs. Metrics and spans derive from records."""
