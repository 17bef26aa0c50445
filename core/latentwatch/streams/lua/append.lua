#!lua
-- Add blocks to the input streams: all of them or none, and once for an idempotency key.
-- Without allow-oom, a full Redis refuses this script before it starts.
local function receipt(outcome) return reply { outcome = outcome, paused_by = field('paused_by') } end

local earlier = key.request and redis.call('GET', key.request)
if earlier then return receipt(earlier == arg.body_hash and 'stored' or 'conflict') end
if tonumber(field('partitions') or #key.streams) ~= #key.streams then return receipt('repartitioned') end

local backlog = 0
for place, stream in ipairs(key.streams) do backlog = backlog + backlog_of(stream, place - 1) end
if backlog >= arg.max_backlog then return receipt('full') end

for place, block in ipairs(arg.blocks) do
  redis.call('XADD', key.streams[block.partition + 1], '*', 'body', blobs.blocks[place])
  if block.records > 1 then
    redis.call('HINCRBY', key.state, 'surplus:' .. block.partition, block.records - 1)
  end
end
if key.request then redis.call('SET', key.request, arg.body_hash, 'EX', arg.remember_seconds) end
return receipt('stored')
