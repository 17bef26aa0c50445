"""Set the score weights, thresholds and sensor limits from held-out rows."""
