#!lua flags=allow-oom
-- Take a partition's lease if it is free, and say where its work stands.
local holder = redis.call('GET', key.lease)
if holder and holder ~= arg.replica then return false end
redis.call('SET', key.lease, arg.replica, 'PX', arg.lease_ms)

local cursor = field('cursor:' .. arg.partition) or '0-0'
return reply {
  cursor = cursor,
  checkpoint_cursor = field('saved:' .. arg.partition) or '0-0',
  saves = number('saves:' .. arg.partition),
  inherits = redis.call('EXISTS', key.checkpoint) < redis.call('EXISTS', key.inherited),
  unsaved_entries = number('kept:' .. arg.partition),
  watched_ms = number('watched:' .. arg.partition),
  settings = field('settings'),
  at_ms = now_ms(),
  settings_ahead = settings_ahead(key.records, arg.partition, cursor),
}
