#!lua flags=allow-oom
-- Record the verdicts on a run of entries and move the cursor past them, as one step.
-- Redis does not roll back, so whatever can refuse or fail comes before the first verdict.
-- It runs on a full Redis, since it is what frees memory; the output budget bounds what it adds.
local state, lease, records = KEYS[1], KEYS[2], KEYS[3]
local partition, replica, lease_ms, revision, from, to = unpack(ARGV, 1, 6)
local entries, surplus, scored, events, budget, audit = unpack(ARGV, 7, 12)
local HEAD = 12 -- the events follow, then the dead letters
local ENTRY_OVERHEAD = 32 -- bytes

local outputs = {
  { key = KEYS[4], name = 'anomalies', first = HEAD + 1, last = HEAD + events },
  { key = KEYS[5], name = 'dead_letters', first = HEAD + events + 1, last = #ARGV },
}

local function as_map(pairs)
  local map = {}
  for at = 1, #pairs, 2 do map[pairs[at]] = pairs[at + 1] end
  return map
end

local function number(field) return tonumber(redis.call('HGET', state, field) or 0) end

local function before(a, b)
  local a_ms, a_seq = a:match('(%d+)-(%d+)')
  local b_ms, b_seq = b:match('(%d+)-(%d+)')
  if a_ms ~= b_ms then return tonumber(a_ms) < tonumber(b_ms) end
  return tonumber(a_seq) < tonumber(b_seq)
end

-- The XRANGE bound of what every consumer group has acknowledged, and the slowest group.
local function acknowledged(key)
  local bound, slowest_id, slowest = '+', nil, nil
  for _, fields in ipairs(redis.call('XINFO', 'GROUPS', key)) do
    local group = as_map(fields)
    local pending = group.pending > 0 and redis.call('XPENDING', key, group.name)[2]
    local id = pending or group['last-delivered-id']
    if not slowest or before(id, slowest_id) or (id == slowest_id and pending) then
      bound, slowest_id, slowest = pending and '(' .. id or id, id, group.name
    end
  end
  return bound, slowest
end

-- Drop the oldest entries to fit the new ones. Returns the group in the way, if one is.
local function make_room(output)
  local length, counted = redis.call('XLEN', output.key), number(output.name .. ':entries')
  local held = counted > 0 and math.floor(number(output.name .. ':bytes') * length / counted) or 0
  output.bytes = 0
  for at = output.first, output.last do output.bytes = output.bytes + #ARGV[at] + ENTRY_OVERHEAD end

  local room, blocker = budget - output.bytes, nil
  if length > 0 and held > room then
    local bound, slowest = acknowledged(output.key)
    repeat
      local oldest = redis.call('XRANGE', output.key, '-', bound, 'COUNT', 64)
      for _, entry in ipairs(oldest) do
        if held <= room then break end
        held, length = held - #entry[2][2] - ENTRY_OVERHEAD, length - 1
      end
      redis.call('XTRIM', output.key, 'MAXLEN', length)
    until held <= room or #oldest == 0
    if length == 0 then held = 0 end
    if held >= tonumber(budget) then blocker = slowest end
  end
  redis.call('HSET', state, output.name .. ':bytes', held, output.name .. ':entries', length)
  return blocker
end

local function write(output)
  for at = output.first, output.last do redis.call('XADD', output.key, '*', 'body', ARGV[at]) end
  redis.call('HINCRBY', state, output.name, output.last - output.first + 1)
  redis.call('HINCRBY', state, output.name .. ':entries', output.last - output.first + 1)
  redis.call('HINCRBY', state, output.name .. ':bytes', output.bytes)
end

-- Entries that left the stream with no verdict were trimmed or deleted by someone else.
local function count_lost()
  local stream = { ['entries-added'] = 0, length = 0 }
  if redis.call('EXISTS', records) == 1 then stream = as_map(redis.call('XINFO', 'STREAM', records)) end
  local gone = stream['entries-added'] - stream.length
  local unaccounted = gone - number('gone:' .. partition)
  local phantom = stream.length == 0 and number('surplus:' .. partition) or 0
  if unaccounted ~= 0 then redis.call('HSET', state, 'gone:' .. partition, gone) end
  if phantom ~= 0 then redis.call('HDEL', state, 'surplus:' .. partition) end
  local lost = math.max(unaccounted, 0) + phantom
  if lost > 0 then redis.call('HINCRBY', state, 'lost', lost) end
  return lost
end

-- A lease that has merely lapsed will do: the cursor shows whether anyone else has worked.
local holder = redis.call('GET', lease)
if holder and holder ~= replica then return { 'deposed' } end
redis.call('SET', lease, replica, 'PX', lease_ms)
if (redis.call('HGET', state, 'cursor:' .. partition) or '0-0') ~= from then return { 'moved' } end
if redis.call('HGET', state, 'revision') ~= revision then return { 'resettled' } end

-- All up to the cursor was trimmed, so an entry there belongs to a new stream under the old key.
if #redis.call('XRANGE', records, '-', from, 'COUNT', 1) > 0 then
  redis.call('HDEL', state, 'cursor:' .. partition)
  return { 'moved' }
end
-- After a failover, this server may never have seen what the worker read.
if to ~= from and #redis.call('XRANGE', records, to, to) == 0 then return { 'moved' } end

for _, output in ipairs(outputs) do
  local blocker = output.last >= output.first and make_room(output)
  if blocker then
    redis.call('HSET', state, 'paused_by', blocker, 'paused_partition', partition)
    return { 'paused', 0, 0, blocker }
  end
end

for _, output in ipairs(outputs) do
  if output.last >= output.first then write(output) end
end
if to ~= from then
  redis.call('XTRIM', records, 'MINID', to)
  redis.call('XDEL', records, to)
  local left = math.max(number('surplus:' .. partition) - surplus, 0)
  redis.call('HSET', state, 'cursor:' .. partition, to, 'surplus:' .. partition, left)
  redis.call('HINCRBY', state, 'gone:' .. partition, entries)
  redis.call('HINCRBY', state, 'records_scored', scored)
end
if redis.call('HGET', state, 'paused_partition') == partition then
  redis.call('HDEL', state, 'paused_by', 'paused_partition')
end

local time = redis.call('TIME')
return { 'committed', time[1] * 1000 + math.floor(time[2] / 1000), audit == '1' and count_lost() or 0 }
