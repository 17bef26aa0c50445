-- For wrk: POST the files that are named after "--" in turn, and report in JSON.
function init(arguments)
  local prepared, turn = {}, 0
  for place, path in ipairs(arguments) do
    local headers = { ["Content-Type"] = "application/json" }
    prepared[place] = wrk.format("POST", nil, headers, io.open(path, "rb"):read("*a"))
  end
  request = function()
    turn = turn % #prepared + 1
    return prepared[turn]
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests": %d, "seconds": %f, "errors": %d, "p50_ms": %f}',
    summary.requests, summary.duration / 1e6,
    errors.status + errors.connect + errors.read + errors.write, latency:percentile(50) / 1e3))
end
