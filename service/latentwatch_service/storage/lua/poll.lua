#!lua flags=allow-oom
-- Return the settings and the live replicas. `arg.heartbeat` names a replica to count as live.
local now = now_ms()
if arg.heartbeat then redis.call('ZADD', key.replicas, now + arg.lease_ms, arg.heartbeat) end
redis.call('ZREMRANGEBYSCORE', key.replicas, '-inf', now)
return { field('settings') or false, redis.call('ZRANGE', key.replicas, 0, -1) }
