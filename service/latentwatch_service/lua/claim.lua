#!lua flags=allow-oom
-- Take a partition's lease if it is free, and return the cursor to read from.
local state, lease = KEYS[1], KEYS[2]
local partition, replica, lease_ms = ARGV[1], ARGV[2], ARGV[3]

local holder = redis.call('GET', lease)
if holder and holder ~= replica then return false end
redis.call('SET', lease, replica, 'PX', lease_ms)
return redis.call('HGET', state, 'cursor:' .. partition) or '0-0'
