#!lua flags=allow-oom
-- Migrate a detector's keys from format 1 to format 2.
if field('revision') ~= arg.seen_revision then return end

-- A partition's checkpoint was one field of a hash. It becomes the first chunk of a list.
local by_partition, from_older_partitions = unpack(key.format_1_checkpoints)
local heirs = 0
for place, checkpoint in ipairs(key.checkpoints) do
  local own = redis.call('HGET', by_partition, place - 1)
  if own then redis.call('RPUSH', checkpoint, own) else heirs = heirs + 1 end
  local last_arrival = (field('cursor:' .. place - 1) or '0'):match('%d+')
  redis.call('HSET', key.state, 'watched:' .. place - 1, last_arrival)
end
if heirs > 0 then
  for _, chunk in ipairs(redis.call('HVALS', from_older_partitions)) do
    redis.call('RPUSH', key.inherited, chunk)
  end
end
redis.call('DEL', by_partition, from_older_partitions)

for id, entry in pairs(as_map(redis.call('HGETALL', key.open_incidents))) do
  redis.call('ZADD', key.incident_ranks, -(tonumber(cjson.decode(entry).peak) or 0), id)
end
redis.call('HSET', key.state, 'heirs', heirs, 'settings', arg.settings, 'revision', arg.revision)
