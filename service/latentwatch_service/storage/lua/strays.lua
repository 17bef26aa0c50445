#!lua flags=allow-oom
-- Move entries from streams that are no partition to ones that are. Returns how many it found.
local MAX_FIELDS = 7000 -- that `unpack` can pass on
local partitions, found = tonumber(field('partitions')) or #key.streams, 0
for stray = partitions, #key.streams - 1 do
  local from, to = key.streams[stray + 1], key.streams[stray % partitions + 1]
  for _, entry in ipairs(redis.call('XRANGE', from, '-', '+', 'COUNT', arg.most - found)) do
    found = found + 1
    if #entry[2] <= MAX_FIELDS then
      redis.call('XADD', to, '*', unpack(entry[2]))
      redis.call('XDEL', from, entry[1])
      redis.call('HINCRBY', key.state, 'seen:' .. stray, 1) -- so that it never counts as lost
    end
  end
  if found == arg.most then break end
end
return found
