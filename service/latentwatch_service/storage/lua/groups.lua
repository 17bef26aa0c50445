#!lua flags=no-writes
-- Each consumer group of the output streams, with what it has not acknowledged.
local groups = {}
for _, name in ipairs(arg.streams) do
  local stream = key[name]
  for _, fields in ipairs(redis.call('EXISTS', stream) == 1 and redis.call('XINFO', 'GROUPS', stream) or {}) do
    local group, length = as_map(fields), redis.call('XLEN', stream)
    local unread = redis.call('XRANGE', stream, '(' .. group['last-delivered-id'], '+', 'COUNT', 1)[1]
    local oldest = group.pending > 0 and redis.call('XPENDING', stream, group.name)[2] or unread and unread[1]
    local waiting = math.min(group.pending + (unread and (group.lag or length) or 0), length)
    table.insert(groups, reply {
      name = group.name,
      stream = name,
      waiting = waiting,
      waiting_bytes = math.floor(waiting * number(name .. ':bytes') / math.max(number(name .. ':entries'), 1)),
      waiting_seconds = oldest and (now_ms() - oldest:match('%d+')) / 1000 or 0,
    })
  end
end
return groups
