#!lua flags=allow-oom
-- Replace the settings if they are still the ones that the caller saw, and leave a trail.
local state, models, audit, checkpoints, older_checkpoints = unpack(KEYS, 1, 5)
local streams = { unpack(KEYS, 6) } -- given only when the number of partitions changes
local seen, settings, columns, note = unpack(ARGV, 1, 4) -- then an id and a file for each model

if (redis.call('HGET', state, 'revision') or '') ~= seen then return 'changed' end
for _, stream in ipairs(streams) do
  if redis.call('XLEN', stream) > 0 then return 'not drained' end
end

local new = cjson.decode(settings)
redis.call('XADD', audit, 'MAXLEN', '~', 10000, '*', 'body', note)
if #streams > 0 and redis.call('EXISTS', checkpoints) == 1 then
  redis.call('RENAME', checkpoints, older_checkpoints) -- each new partition picks its assets out
end
for at = 5, #ARGV, 2 do redis.call('HSET', models, ARGV[at], ARGV[at + 1]) end
for _, id in ipairs(redis.call('HKEYS', models)) do
  if id ~= new.model and id ~= new.previous and id ~= new.shadow then redis.call('HDEL', models, id) end
end
local pair = new.model .. ' ' .. tostring(new.shadow ~= cjson.null and new.shadow)
if redis.call('HGET', state, 'compared') ~= pair then
  redis.call('HDEL', state, 'by_neither', 'by_active', 'by_shadow', 'by_both')
end
redis.call('HSET', state, 'revision', new.revision, 'settings', settings, 'compared', pair,
  'partitions', new.partitions, 'columns', columns)
return 'settled'
