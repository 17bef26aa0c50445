#!lua flags=allow-oom
-- Give up a lease, unless another replica has it by now.
if redis.call('GET', key.lease) == arg.replica then redis.call('DEL', key.lease) end
