#!lua flags=allow-oom
-- Give up a lease, unless another replica has it by now.
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end
