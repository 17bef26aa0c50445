#!lua flags=allow-oom
-- Count this replica as live, and renew the leases that it holds.
local now = now_ms()
redis.call('ZADD', key.replicas, now + arg.lease_ms, arg.replica)
redis.call('ZREMRANGEBYSCORE', key.replicas, '-inf', now)
for _, lease in ipairs(key.leases) do
  if redis.call('GET', lease) == arg.replica then redis.call('PEXPIRE', lease, arg.lease_ms) end
end
return redis.call('ZRANGE', key.replicas, 0, -1)
