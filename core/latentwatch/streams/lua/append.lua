#!lua
-- Add blocks to the input streams: all of them or none, and once for an idempotency key.
-- Without allow-oom, a full Redis refuses this script before it starts.
local info = redis.pcall('INFO', 'replication')
local server = type(info) == 'string' and info:match('master_replid:(%x+)') or nil

local function receipt(outcome)
  local replicas = server and number('replication:live')
  return reply { outcome = outcome, paused_by = field('paused_by'), server = server, replicas = replicas }
end

-- After any change of role or replicas, replication.lua must first find this server safe to use.
if server then
  local _, online = info:gsub('state=online', '')
  local is_settled = field('replication:settled') == online .. ':' .. server
  if not is_settled or info:find('role:slave') then return receipt('unsettled') end
end

local earlier = key.request and redis.call('GET', key.request)
if earlier then return receipt(earlier == arg.body_hash and 'stored' or 'conflict') end
if tonumber(field('partitions') or #key.streams) ~= #key.streams then return receipt('repartitioned') end

local backlog = 0
for place, stream in ipairs(key.streams) do backlog = backlog + backlog_of(stream, place - 1) end
local max_backlog = arg.max_backlog or tonumber(field('max_backlog') or arg.default_max_backlog)
if backlog >= max_backlog then return receipt('full') end

for place, block in ipairs(arg.blocks) do
  redis.call('XADD', key.streams[block.partition + 1], '*', 'body', blobs.blocks[place])
  if block.records > 1 then
    redis.call('HINCRBY', key.state, 'surplus:' .. block.partition, block.records - 1)
  end
end
if key.request then redis.call('SET', key.request, arg.body_hash, 'EX', arg.remember_seconds) end
return receipt('stored')
