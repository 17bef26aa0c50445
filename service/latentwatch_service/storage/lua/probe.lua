#!lua
-- With no flags, Redis refuses this script whenever it would refuse a write, though it seldom
-- makes one. It leaves the backlog limit for clients that append directly, and returns the share
-- of maxmemory that is in use, in percent.
if number('max_backlog') ~= arg.max_backlog then
  redis.call('HSET', key.state, 'max_backlog', arg.max_backlog)
end

local info = redis.pcall('INFO', 'memory')
local function bytes(name)
  return type(info) == 'string' and tonumber(info:match('\n' .. name .. ':(%d+)')) or 0
end
if bytes('maxmemory') == 0 then return 0 end
return 100 * (bytes('used_memory') - bytes('mem_not_counted_for_evict')) / bytes('maxmemory')
