#!lua flags=allow-oom
-- Add, refresh and remove problems. One that is listed already keeps its start and its count.
local now = now_ms() / 1000
for _, name in ipairs(arg.resolved) do redis.call('HDEL', key.problems, name) end
for name, text in pairs(as_map(redis.call('HGETALL', key.problems))) do
  local known, entry = cjson.decode(text), arg.entries[name]
  if known.expires <= now then
    redis.call('HDEL', key.problems, name)
  elseif entry then
    entry.since, entry.count = known.since, known.count + entry.count
  end
end
for name, entry in pairs(arg.entries) do
  entry.expires = now + entry.lifetime
  redis.call('HSET', key.problems, name, cjson.encode(entry))
end
