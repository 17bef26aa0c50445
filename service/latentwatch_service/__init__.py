"""The HTTP service, and the workers that score the Redis streams."""
