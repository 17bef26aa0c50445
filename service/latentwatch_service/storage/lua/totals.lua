#!lua flags=no-writes
-- The totals and the backlog at one instant.
local now = now_ms()
local backlog, oldest = 0, now
for place, stream in ipairs(key.streams) do
  local cursor = field('cursor:' .. place - 1) or '0-0'
  local first = redis.pcall('XRANGE', stream, '(' .. cursor, '+', 'COUNT', 1)[1]
  backlog = backlog + math.max(backlog_of(stream, place - 1), first and 1 or 0)
  if first then oldest = math.min(oldest, tonumber(first[1]:match('%d+'))) end
end
return reply {
  backlog = backlog,
  backlog_age_seconds = (now - oldest) / 1000,
  paused_by = field('paused_by'),
  records_scored = number('records_scored'),
  repeats = number('repeats'),
  late = number('late'),
  anomalies = number('anomalies'),
  dead_letters = number('dead_letters'),
  lost = number('lost'),
  trimmed = {
    anomalies = number('anomalies:trimmed'),
    incidents = number('incidents:trimmed'),
    dead_letters = number('dead_letters:trimmed'),
  },
  open_incidents = redis.call('HLEN', key.open_incidents),
}
