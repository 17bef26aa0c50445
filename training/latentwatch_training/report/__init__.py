"""Self-contained HTML reports: one on a training run, one on a scored file."""
