#!lua flags=allow-oom
-- Write the results of a run of entries and move the cursor past them, as one step.
-- Redis does not roll back, so every check comes before the first result is written.
-- It runs on a full Redis, since it is what frees memory; the output budgets bound what it adds.
local partition, from, to = arg.partition, arg.after, arg.last
local ENTRY_OVERHEAD = 32 -- bytes
local UNDELIVERED_BUDGETS = 4 -- that incident entries may fill while the webhook has not had them
local FRESH_MS = 3600 * 1000 -- an entry trimmed sooner has probably not been read

local result = { trimmed_fresh = {}, undelivered = 0, lost = 0 }
local function finish(outcome)
  result.outcome, result.at_ms = outcome, now_ms()
  return reply(result)
end

local outputs = {}
for name, budget in pairs(arg.budgets) do
  local output = { name = name, key = key[name], bodies = blobs[name], budget = budget, bytes = 0 }
  for _, body in ipairs(output.bodies) do output.bytes = output.bytes + #body + ENTRY_OVERHEAD end
  table.insert(outputs, output)
end

-- The XRANGE bound of what every consumer group has acknowledged, and the slowest group.
local function acknowledged(stream)
  local bound, slowest_id, slowest = '+', nil, nil
  for _, fields in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
    local group = as_map(fields)
    local pending = group.pending > 0 and redis.call('XPENDING', stream, group.name)[2]
    local id = pending or group['last-delivered-id']
    if not slowest or before(id, slowest_id) or (id == slowest_id and pending) then
      bound, slowest_id, slowest = pending and '(' .. id or id, id, group.name
    end
  end
  return bound, slowest
end

local function count_trimmed(name, count, fresh, last_id)
  redis.call('HINCRBY', key.state, name .. ':trimmed', count)
  redis.call('HSET', key.state, name .. ':last_trimmed', last_id)
  result.trimmed_fresh[name] = fresh
  if name == 'dead_letters' then -- these were the only copies of unscored records
    redis.call('HINCRBY', key.state, 'lost', count)
    result.trimmed_fresh[name] = count
  end
end

-- Trim the oldest entries to fit the new ones. Returns the consumer group that prevents it, if any.
local function make_room(output)
  local name, length = output.name, redis.call('XLEN', output.key)
  local counted = number(name .. ':entries')
  local held = counted > 0 and math.floor(number(name .. ':bytes') * length / counted) or 0
  local blocker
  if length > 0 and held + output.bytes > output.budget then
    local bound, slowest = acknowledged(output.key)
    local delivered = name == 'incidents' and arg.has_webhook and field('webhook')
    local fresh_from = slowest and math.huge or now_ms() - FRESH_MS
    local count, fresh, last_id, fits = 0, 0, nil, false
    repeat
      local oldest = redis.call('XRANGE', output.key, '-', bound, 'COUNT', 64)
      for _, entry in ipairs(oldest) do
        local undelivered = delivered and before(delivered, entry[1])
        fits = held + output.bytes <= output.budget * (undelivered and UNDELIVERED_BUDGETS or 1)
        if fits then break end
        held, count, last_id = held - #entry[2][2] - ENTRY_OVERHEAD, count + 1, entry[1]
        if undelivered then
          result.undelivered = result.undelivered + 1
        elseif not delivered and tonumber(last_id:match('%d+')) > fresh_from then
          fresh = fresh + 1
        end
      end
      redis.call('XTRIM', output.key, 'MAXLEN', length - count)
    until fits or #oldest == 0
    if count > 0 then count_trimmed(name, count, fresh, last_id) end
    length = length - count
    if length == 0 then held = 0 end
    if held >= output.budget and not fits then blocker = slowest end
  end
  redis.call('HSET', key.state, name .. ':bytes', held, name .. ':entries', length)
  return blocker
end

local function write(output)
  for _, body in ipairs(output.bodies) do redis.call('XADD', output.key, '*', 'body', body) end
  redis.call('HINCRBY', key.state, output.name, #output.bodies)
  redis.call('HINCRBY', key.state, output.name .. ':entries', #output.bodies)
  redis.call('HINCRBY', key.state, output.name .. ':bytes', output.bytes)
end

local function update_open_incidents()
  for place, incident in ipairs(arg.incidents) do
    if incident.is_open then
      redis.call('HSET', key.open_incidents, incident.id, blobs.incidents[place])
      redis.call('ZADD', key.incident_ranks, -incident.peak, incident.id)
    else
      redis.call('HDEL', key.open_incidents, incident.id)
      redis.call('ZREM', key.incident_ranks, incident.id)
    end
  end
end

local function describe_input()
  if redis.call('EXISTS', key.records) == 0 then
    return { ['entries-added'] = 0, length = 0, ['last-generated-id'] = '0-0' }
  end
  return as_map(redis.call('XINFO', 'STREAM', key.records))
end

-- Whether the input was deleted and created again, with ids that the cursor would skip.
local function is_new_stream()
  local kept = number('kept:' .. partition) > 0
  if kept and has_entry(key.records, from) then return false end
  if #redis.call('XRANGE', key.records, '-', from, 'COUNT', 1) == 0 then return false end
  if not kept then return true end
  local stream = describe_input()
  return before(stream['last-generated-id'], from) or stream['entries-added'] < number('seen:' .. partition)
end

local function move_cursor()
  local surplus = math.max(number('surplus:' .. partition) - arg.extra_records, 0)
  redis.call('HSET', key.state, 'cursor:' .. partition, to, 'surplus:' .. partition, surplus)
  redis.call('HINCRBY', key.state, 'seen:' .. partition, arg.entries)
  redis.call('HINCRBY', key.state, 'kept:' .. partition, arg.entries)
end

local function add_totals()
  for name, count in pairs(arg.totals) do
    if count > 0 then redis.call('HINCRBY', key.state, name, count) end
  end
  if arg.compared ~= field('compared') then return end
  for case, count in pairs(arg.comparison) do redis.call('HINCRBY', key.state, case, count) end
end

-- The checkpoint replaces the scored entries when a worker restarts, so they can go.
local function save_checkpoint()
  local inherited = redis.call('EXISTS', key.checkpoint) < redis.call('EXISTS', key.inherited)
  if inherited and redis.call('HINCRBY', key.state, 'heirs', -1) <= 0 then redis.call('UNLINK', key.inherited) end
  if arg.is_snapshot then redis.call('UNLINK', key.checkpoint) end
  for _, chunk in ipairs(blobs.checkpoint) do redis.call('RPUSH', key.checkpoint, chunk) end
  redis.call('HINCRBY', key.state, 'saves:' .. partition, 1)
  redis.call('XTRIM', key.records, 'MINID', to)
  redis.call('XDEL', key.records, to)
  redis.call('HSET', key.state, 'saved:' .. partition, to, 'kept:' .. partition, 0)
end

-- Entries that are gone from the input but were never scored were removed by someone else.
local function count_lost()
  local stream = describe_input()
  local gone = stream['entries-added'] - stream.length
  local unaccounted = gone - number('seen:' .. partition)
  local in_lost_blocks = stream.length == 0 and number('surplus:' .. partition) or 0
  if unaccounted ~= 0 then redis.call('HSET', key.state, 'seen:' .. partition, gone) end
  if in_lost_blocks ~= 0 then redis.call('HDEL', key.state, 'surplus:' .. partition) end
  local lost = math.max(unaccounted, 0) + in_lost_blocks
  if lost > 0 then redis.call('HINCRBY', key.state, 'lost', lost) end
  return lost
end

-- Fencing. Commit even if the lease has expired, unless another replica holds it now. The cursor
-- and the count of saves show whether another worker has committed in between.
local holder = redis.call('GET', key.lease)
if holder and holder ~= arg.replica then return finish('lease lost') end
redis.call('SET', key.lease, arg.replica, 'PX', arg.lease_ms)
if (field('cursor:' .. partition) or '0-0') ~= from or number('saves:' .. partition) ~= arg.saves then
  return finish('cursor moved')
end
local has_settings = field('revision') == arg.revision or settings_ahead(key.records, partition, to)
if not has_settings or partition >= number('partitions') then return finish('settings missed') end
if is_new_stream() then
  redis.call('HDEL', key.state, 'cursor:' .. partition, 'saved:' .. partition, 'kept:' .. partition)
  return finish('cursor moved')
end
-- After a failover, this server may never have had what the worker read.
if to ~= from and not has_entry(key.records, to) then return finish('cursor moved') end

redis.call('LLEN', key.checkpoint) -- these fail now if a key is of the wrong type
redis.call('HLEN', key.open_incidents)
redis.call('ZCARD', key.incident_ranks)
for _, output in ipairs(outputs) do
  result.paused_by = make_room(output)
  if result.paused_by then
    redis.call('HSET', key.state, 'paused_by', result.paused_by, 'paused_partition', partition)
    return finish('paused')
  end
end

for _, output in ipairs(outputs) do write(output) end
update_open_incidents()
if to ~= from then move_cursor() end
add_totals()
if #blobs.checkpoint > 0 then save_checkpoint() end
if field('paused_partition') == tostring(partition) then
  redis.call('HDEL', key.state, 'paused_by', 'paused_partition')
end
if number('kept:' .. partition) == 0 then result.lost = count_lost() end
if arg.is_watching then redis.call('HSET', key.state, 'watched:' .. partition, now_ms()) end
return finish('committed')
