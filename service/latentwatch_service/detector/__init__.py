"""A served model with its settings."""
