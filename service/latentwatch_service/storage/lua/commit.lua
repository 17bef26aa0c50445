#!lua flags=allow-oom
-- Record the verdicts on a run of entries and move the cursor past them, as one step.
-- Redis does not roll back, so whatever can refuse or fail comes before the first verdict.
-- It runs on a full Redis, since it is what frees memory; the output budget bounds what it adds.
local state, lease, records, checkpoints, open_incidents = unpack(KEYS, 1, 5)
local partition, replica, lease_ms, revision, from, to = unpack(ARGV, 1, 6)
local entries, surplus, scored, budget, checkpoint = unpack(ARGV, 7, 11)
local CASES = { 'by_neither', 'by_active', 'by_shadow', 'by_both' } -- their counts follow,
local STREAMS = { 'anomalies', 'dead_letters', 'incidents', 'recent', 'pulse' } -- then theirs,
local COUNTS = 11 + #CASES -- and then the streams' entries
local ENTRY_OVERHEAD = 32 -- bytes
local PULSE_BYTES = 2 ^ 22

local outputs, last = {}, COUNTS + #STREAMS
for place, name in ipairs(STREAMS) do
  local output = { key = KEYS[5 + place], name = name, first = last + 1 }
  last = last + ARGV[COUNTS + place]
  output.last, output.budget = last, math.min(budget, name == 'pulse' and PULSE_BYTES or budget)
  if output.last >= output.first then table.insert(outputs, output) end
end

local function number(field) return tonumber(redis.call('HGET', state, field) or 0) end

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

  local room, blocker = output.budget - output.bytes, nil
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
    if held >= output.budget then blocker = slowest end
  end
  redis.call('HSET', state, output.name .. ':bytes', held, output.name .. ':entries', length)
  return blocker
end

local function write(output)
  for at = output.first, output.last do
    redis.call('XADD', output.key, '*', 'body', ARGV[at])
    if output.name == 'incidents' then
      local id, change = ARGV[at]:match('^{"incident_id":"(%x+)","state":"(%a+)"')
      if change == 'closed' then
        redis.call('HDEL', open_incidents, id)
      else
        redis.call('HSET', open_incidents, id, ARGV[at])
      end
    end
  end
  redis.call('HINCRBY', state, output.name, output.last - output.first + 1)
  redis.call('HINCRBY', state, output.name .. ':entries', output.last - output.first + 1)
  redis.call('HINCRBY', state, output.name .. ':bytes', output.bytes)
end

local function describe_input()
  if redis.call('EXISTS', records) == 0 then
    return { ['entries-added'] = 0, length = 0, ['last-generated-id'] = '0-0' }
  end
  return as_map(redis.call('XINFO', 'STREAM', records))
end

-- Whether the key was deleted and written anew, with ids that the cursor would pass over.
local function is_new_stream()
  local kept = number('kept:' .. partition) > 0
  if kept and #redis.call('XRANGE', records, from, from) > 0 then return false end
  if #redis.call('XRANGE', records, '-', from, 'COUNT', 1) == 0 then return false end
  if not kept then return true end
  local stream = describe_input()
  return before(stream['last-generated-id'], from) or stream['entries-added'] < number('seen:' .. partition)
end

-- Drop what is scored. The checkpoint stands in for it when a worker starts again.
local function trim_input()
  redis.call('HSET', checkpoints, partition, checkpoint)
  redis.call('XTRIM', records, 'MINID', to)
  redis.call('XDEL', records, to)
  redis.call('HSET', state, 'saved:' .. partition, to, 'kept:' .. partition, 0)
end

-- After trimming, entries that are neither there nor scored were removed by someone else.
local function count_lost()
  local stream = describe_input()
  local gone = stream['entries-added'] - stream.length
  local unaccounted = gone - number('seen:' .. partition)
  local phantom = stream.length == 0 and number('surplus:' .. partition) or 0
  if unaccounted ~= 0 then redis.call('HSET', state, 'seen:' .. partition, gone) end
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

if is_new_stream() then
  redis.call('HDEL', state, 'cursor:' .. partition, 'saved:' .. partition, 'kept:' .. partition)
  return { 'moved' }
end
-- After a failover, this server may never have seen what the worker read.
if to ~= from and #redis.call('XRANGE', records, to, to) == 0 then return { 'moved' } end

redis.call('HLEN', checkpoints) -- these fail now if a key is of the wrong type
redis.call('HLEN', open_incidents)

for _, output in ipairs(outputs) do
  local blocker = make_room(output)
  if blocker then
    redis.call('HSET', state, 'paused_by', blocker, 'paused_partition', partition)
    return { 'paused', 0, 0, blocker }
  end
end

for _, output in ipairs(outputs) do write(output) end
if to ~= from then
  local left = math.max(number('surplus:' .. partition) - surplus, 0)
  redis.call('HSET', state, 'cursor:' .. partition, to, 'surplus:' .. partition, left)
  redis.call('HINCRBY', state, 'seen:' .. partition, entries)
  redis.call('HINCRBY', state, 'kept:' .. partition, entries)
  redis.call('HINCRBY', state, 'records_scored', scored)
  for place, case in ipairs(CASES) do
    if ARGV[11 + place] ~= '0' then redis.call('HINCRBY', state, case, ARGV[11 + place]) end
  end
end
if checkpoint ~= '' then trim_input() end
if redis.call('HGET', state, 'paused_partition') == partition then
  redis.call('HDEL', state, 'paused_by', 'paused_partition')
end
local can_audit = (checkpoint ~= '' or to == from) and number('kept:' .. partition) == 0
return { 'committed', now_ms(), can_audit and count_lost() or 0 }
