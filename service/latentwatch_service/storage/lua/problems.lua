#!lua flags=no-writes
-- The problems that have not expired, as name, entry, name, entry...
local now, listed = now_ms() / 1000, {}
for name, text in pairs(as_map(redis.call('HGETALL', key.problems))) do
  if cjson.decode(text).expires > now then
    table.insert(listed, name)
    table.insert(listed, text)
  end
end
return listed
