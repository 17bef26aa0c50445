#!lua flags=no-writes
-- The totals and the backlog at one instant.
local state, open_incidents, streams = KEYS[1], KEYS[2], { unpack(KEYS, 3) }

local now = now_ms()
local backlog, oldest = 0, now
for place, stream in ipairs(streams) do
  local cursor = redis.call('HGET', state, 'cursor:' .. place - 1) or '0-0'
  local first = redis.pcall('XRANGE', stream, '(' .. cursor, '+', 'COUNT', 1)[1]
  backlog = backlog + math.max(backlog_of(state, stream, place - 1), first and 1 or 0)
  if first then oldest = math.min(oldest, tonumber(first[1]:match('%d+'))) end
end
local totals = redis.call('HMGET', state, 'records_scored', 'anomalies', 'dead_letters', 'lost')
table.insert(totals, redis.call('HLEN', open_incidents))
return { backlog, now - oldest, redis.call('HGET', state, 'paused_by'), totals }
