#!lua flags=allow-oom
-- Save a target's progress, as one step. It runs on a full Redis, or entries would be sent again.
-- A replica that is behind another neither moves the cursor back nor sets aside what that one sent.
local cursor = field(arg.target)
if cursor and arg.only_if_new then return end
cursor = cursor or '0-0'

for place, id in ipairs(arg.set_aside) do
  if before(cursor, id) then redis.call('HSET', key.retries, id, blobs.bodies[place]) end
end
for _, id in ipairs(arg.finished) do redis.call('HDEL', key.retries, id) end
if before(cursor, arg.cursor) then cursor = arg.cursor end
if cursor ~= field(arg.target) then redis.call('HSET', key.state, arg.target, cursor) end
