-- Functions for every script. They are put in behind its first line, which holds its flags.

-- A partition's unscored records. Its stream counts each block once, so the surplus counts their
-- other records; and it still holds the entries that were scored since the last checkpoint.
-- XLEN also fails on a key of the wrong type, before anything has been written.
local function backlog_of(state, stream, partition)
  local counts = redis.call('HMGET', state, 'surplus:' .. partition, 'kept:' .. partition)
  return math.max(redis.call('XLEN', stream) - (counts[2] or 0), 0) + (counts[1] or 0)
end

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function as_map(pairs)
  local map = {}
  for at = 1, #pairs, 2 do map[pairs[at]] = pairs[at + 1] end
  return map
end

-- Whether one entry id comes before another. As text, 10-0 would come before 9-0.
local function before(a, b)
  local a_ms, a_seq = a:match('(%d+)-(%d+)')
  local b_ms, b_seq = b:match('(%d+)-(%d+)')
  if a_ms ~= b_ms then return tonumber(a_ms) < tonumber(b_ms) end
  return tonumber(a_seq) < tonumber(b_seq)
end
