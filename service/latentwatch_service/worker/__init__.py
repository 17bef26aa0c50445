"""Score the Redis streams: one worker for each partition."""
