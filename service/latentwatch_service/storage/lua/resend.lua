#!lua
-- Move a dead letter's original back to the input, once.
local dead_letters, records = KEYS[1], KEYS[2]
local id, original = ARGV[1], ARGV[2]

if #redis.call('XRANGE', dead_letters, id, id) == 0 then return 0 end
redis.call('XADD', records, '*', 'body', original)
return redis.call('XDEL', dead_letters, id)
