#!lua flags=allow-oom
-- Replace the settings if they are still the ones that the caller saw, and leave a trail.
local state, model, audit = KEYS[1], KEYS[2], KEYS[3]
local checkpoints, older_checkpoints = KEYS[4], KEYS[5]
local must_be_drained = { unpack(KEYS, 6) } -- given when the number of partitions changes
local seen, revision, settings, partitions, model_file, note = unpack(ARGV)

if (redis.call('HGET', state, 'revision') or '') ~= seen then return 'changed' end
for _, stream in ipairs(must_be_drained) do
  if redis.call('XLEN', stream) > 0 then return 'not drained' end
end

redis.call('XADD', audit, 'MAXLEN', '~', 10000, '*', 'body', note)
if #must_be_drained > 0 and redis.call('EXISTS', checkpoints) == 1 then
  redis.call('RENAME', checkpoints, older_checkpoints) -- each new partition picks its assets out
end
if model_file ~= '' then redis.call('SET', model, model_file) end
redis.call('HSET', state, 'revision', revision, 'settings', settings, 'partitions', partitions)
return 'settled'
