#!lua
-- Move dead letters' originals back to the input, each once. Returns how many.
local moved = 0
for place, letter in ipairs(arg.letters) do
  if has_entry(key.dead_letters, letter.id) then
    redis.call('XADD', key.streams[letter.partition + 1], '*', 'body', blobs.originals[place])
    moved = moved + redis.call('XDEL', key.dead_letters, letter.id)
  end
end
return moved
