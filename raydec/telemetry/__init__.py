"""OpenTelemetry traces, Prometheus metrics, JSON logs, and recordings of draft acceptance. None holds users' text."""
