#!lua flags=allow-oom
-- Return the settings and the replicas that live, after saying that this one does, if it is named.
local state, replicas = KEYS[1], KEYS[2]
local replica, lease_ms = ARGV[1], ARGV[2]

local now = now_ms()
if replica ~= '' then redis.call('ZADD', replicas, now + lease_ms, replica) end
redis.call('ZREMRANGEBYSCORE', replicas, '-inf', now)
return { redis.call('HGET', state, 'settings'), redis.call('ZRANGE', replicas, 0, -1) }
