#!lua flags=no-writes
-- The totals and the backlog at one instant.
local state, streams = KEYS[1], { unpack(KEYS, 2) }

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local backlog, oldest = 0, now
for place, stream in ipairs(streams) do
  local first = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
  if first then
    local surplus = redis.call('HGET', state, 'surplus:' .. place - 1) or 0
    backlog = backlog + redis.call('XLEN', stream) + surplus
    oldest = math.min(oldest, tonumber(first[1]:match('%d+')))
  end
end
local totals = redis.call('HMGET', state, 'records_scored', 'anomalies', 'dead_letters', 'lost')
return { backlog, now - oldest, redis.call('HGET', state, 'paused_by'), totals }
