-- For wrk: POST the file that is named after "--", and report in JSON.
function init(arguments)
  wrk.method = "POST"
  wrk.body = io.open(arguments[1], "rb"):read("*a")
  wrk.headers["Content-Type"] = "application/json"
  local prepared = wrk.format()
  request = function() return prepared end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests": %d, "seconds": %f, "errors": %d, "p50_ms": %f}',
    summary.requests, summary.duration / 1e6,
    errors.status + errors.connect + errors.read + errors.write, latency:percentile(50) / 1e3))
end
