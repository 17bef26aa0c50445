#!lua
-- Add blocks to the input streams: all of them or none, and once for an idempotency key.
-- Without allow-oom, a full Redis refuses this script before it starts.
local state, request = KEYS[1], KEYS[2]
local streams = { unpack(KEYS, 3) }
local max_backlog, body_hash, remember_seconds = tonumber(ARGV[1]), ARGV[2], ARGV[3]
local FIRST_BLOCK = 4 -- then partition, records, block for each

local partitions, paused_by = unpack(redis.call('HMGET', state, 'partitions', 'paused_by'))
if body_hash ~= '' then
  local earlier = redis.call('GET', request)
  if earlier then return { earlier == body_hash and 'stored' or 'conflict', paused_by } end
end
if partitions and tonumber(partitions) ~= #streams then return { 'repartitioned', paused_by } end

local backlog = 0
for place, stream in ipairs(streams) do backlog = backlog + backlog_of(state, stream, place - 1) end
if backlog >= max_backlog then return { 'full', paused_by } end

for at = FIRST_BLOCK, #ARGV, 3 do
  redis.call('XADD', streams[ARGV[at] + 1], '*', 'body', ARGV[at + 2])
  if ARGV[at + 1] ~= '1' then
    redis.call('HINCRBY', state, 'surplus:' .. ARGV[at], ARGV[at + 1] - 1)
  end
end
if body_hash ~= '' then redis.call('SET', request, body_hash, 'EX', remember_seconds) end
return { 'stored', paused_by }
