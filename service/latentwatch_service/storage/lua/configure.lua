#!lua flags=allow-oom
-- Replace the settings if they are still those that the caller saw, and tell the workers.
if (field('revision') or '') ~= arg.seen_revision then return 'conflict' end

local new = cjson.decode(arg.settings)
local repartitions = #key.streams > 0 and #key.streams ~= new.partitions
for place, stream in ipairs(key.streams) do
  local inherits = redis.call('EXISTS', key.checkpoints[place]) < redis.call('EXISTS', key.inherited)
  if (redis.call('XLEN', stream) > 0 or inherits) and repartitions then return 'not drained' end
end

redis.call('XADD', key.audit, 'MAXLEN', '~', 10000, '*', 'body', arg.audit_entry)
if not repartitions then
  for place, stream in ipairs(key.streams) do
    local id = redis.call('XADD', stream, '*', 'body', blobs.control[1])
    redis.call('HSET', key.state, 'settings_entry:' .. place - 1, id)
  end
else -- Each new partition picks its assets from the old checkpoints. The last to do so deletes them.
  redis.call('DEL', key.inherited)
  for _, checkpoint in ipairs(key.checkpoints) do
    while redis.call('LMOVE', checkpoint, key.inherited, 'LEFT', 'RIGHT') do end
  end
  redis.call('HSET', key.state, 'heirs', new.partitions)
  redis.call('HDEL', key.state, 'paused_by', 'paused_partition')
  local watched = 0
  for old = 0, #key.streams - 1 do watched = math.max(watched, number('watched:' .. old)) end
  for partition = 0, new.partitions - 1 do redis.call('HSET', key.state, 'watched:' .. partition, watched) end
end

for place, id in ipairs(arg.model_ids) do redis.call('HSET', key.models, id, blobs.models[place]) end
for _, id in ipairs(redis.call('HKEYS', key.models)) do
  if id ~= new.model and id ~= new.previous and id ~= new.shadow then redis.call('HDEL', key.models, id) end
end
if field('compared') ~= arg.compared then
  redis.call('HDEL', key.state, 'by_neither', 'by_active', 'by_shadow', 'by_both')
end
redis.call('HSET', key.state, 'revision', new.revision, 'settings', arg.settings,
  'compared', arg.compared, 'partitions', new.partitions, 'columns', arg.columns)
return 'done'
