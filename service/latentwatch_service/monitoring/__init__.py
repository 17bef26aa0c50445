"""Metrics, score summaries and drift."""
