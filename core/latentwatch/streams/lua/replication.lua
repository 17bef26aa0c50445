#!lua flags=allow-oom
-- Remember how many live replicas this primary has, and say whether it is safe to write to.
-- A replica that left may have been promoted, and all that is written here would then be discarded.
local MAX_LAG_SECONDS = 2 -- a replica acknowledges once a second

local info = redis.pcall('INFO', 'replication')
if type(info) ~= 'string' then return reply {} end -- this user may not read INFO
if info:find('role:slave') then return redis.error_reply('READONLY This server is a replica.') end

local server, live = info:match('master_replid:(%x+)'), 0
if not server then return reply {} end
-- CLUSTER FAILOVER loses nothing, because it pauses writes by itself.
if not tostring(redis.pcall('INFO', 'cluster')):find('cluster_enabled:1') then
  for lag in info:gmatch('state=online,offset=%d+,lag=(%d+)') do
    if tonumber(lag) <= MAX_LAG_SECONDS then live = live + 1 end
  end
end

if field('replication:server') == server and live < number('replication:live') then
  redis.call('HDEL', key.state, 'replication:settled')
  redis.call('HSETNX', key.state, 'replication:left_at', now_ms())
  -- The replica counts as dead once a new connection still leads here after the hold.
  if not arg.reconnected or now_ms() < number('replication:left_at') + arg.hold_ms then
    return reply { server = server, in_doubt = true }
  end
end

-- append.lua compares this with what it sees.
local _, online = info:gsub('state=online', '')
local settled = online .. ':' .. server
if field('replication:settled') ~= settled or number('replication:live') ~= live then
  redis.call('HSET', key.state,
    'replication:settled', settled, 'replication:server', server, 'replication:live', live)
  redis.call('HDEL', key.state, 'replication:left_at')
end
-- WAIT covers what came before its own connection's last write, so make one.
if arg.mark then redis.call('HINCRBY', key.state, 'replication:marks', 1) end
return reply { server = server, replicas = live }
