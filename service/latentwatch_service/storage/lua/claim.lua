#!lua flags=allow-oom
-- Take a partition's lease if it is free. Returns its cursor, and the cursor of its checkpoint.
local state, lease = KEYS[1], KEYS[2]
local partition, replica, lease_ms = ARGV[1], ARGV[2], ARGV[3]

local holder = redis.call('GET', lease)
if holder and holder ~= replica then return false end
redis.call('SET', lease, replica, 'PX', lease_ms)
local cursors = redis.call('HMGET', state, 'cursor:' .. partition, 'saved:' .. partition)
return { cursors[1] or '0-0', cursors[2] or '0-0' }
