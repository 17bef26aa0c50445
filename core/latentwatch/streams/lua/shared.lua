-- Code that every script starts with. ARGV[1] names the keys, the arguments and the lists of
-- binary values that follow it; see `named_call`.
local call = cjson.decode(ARGV[1])
local key, arg, blobs = call.keys, call.args, {}
local taken = 1
for _, list in ipairs(call.blobs) do
  local values = {}
  for place = 1, list.count do values[place] = ARGV[taken + place] end
  blobs[list.name], taken = values, taken + list.count
end

local reply = cjson.encode

-- A field of the detector's state hash: as text, nil if it is absent; or as a number.
local function field(name) return redis.call('HGET', key.state, name) or nil end
local function number(name) return tonumber(field(name) or 0) end

-- The state hash has these fields for each partition N:
--   cursor:N   the last entry that was scored       saved:N  the last that the checkpoint covers
--   seen:N     how many entries were ever scored    kept:N   how many of those are not trimmed yet
--   surplus:N  unscored records beyond one for each entry, since a block holds many
local function backlog_of(stream, partition)
  local unscored = math.max(redis.call('XLEN', stream) - number('kept:' .. partition), 0)
  return unscored + number('surplus:' .. partition)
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

local function has_entry(stream, id) return #redis.call('XRANGE', stream, id, id) > 0 end

-- Whether one entry id comes before another. As text, 10-0 would come before 9-0.
local function before(a, b)
  local a_ms, a_seq = a:match('(%d+)-(%d+)')
  local b_ms, b_seq = b:match('(%d+)-(%d+)')
  if a_ms ~= b_ms then return tonumber(a_ms) < tonumber(b_ms) end
  return tonumber(a_seq) < tonumber(b_seq)
end

-- Whether the control message with the current settings still lies beyond a cursor.
local function settings_ahead(stream, partition, cursor)
  local id = field('settings_entry:' .. partition)
  return id ~= nil and before(cursor, id) and has_entry(stream, id)
end
