"""Records that are kept after scoring."""
