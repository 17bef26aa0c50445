#!lua flags=no-writes
-- The entries that follow an id, and whether some between the two have been trimmed.
local trimmed = field(arg.name .. ':last_trimmed')
local has_gap = trimmed ~= nil and before(arg.after, trimmed)
return { has_gap and 1 or 0, redis.call('XRANGE', key.stream, '(' .. arg.after, '+', 'COUNT', arg.count) }
