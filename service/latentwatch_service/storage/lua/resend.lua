#!lua
-- Move a dead letter's original back to the input, once.
if not has_entry(key.dead_letters, arg.id) then return 0 end
redis.call('XADD', key.records, '*', 'body', blobs.originals[1])
return redis.call('XDEL', key.dead_letters, arg.id)
