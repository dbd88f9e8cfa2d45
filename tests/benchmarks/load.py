"""Bounded load from `wrk`, on loopback."""

import json
import subprocess
import tempfile
from typing import NamedTuple

_SCRIPT = """
local requests, next = {}, 0
function init(args)
  for line in io.lines(args[1]) do
    local path, body = line:match("(%S+) ?(.*)")
    local method = body == "" and "GET" or "POST"
    requests[#requests + 1] = wrk.format(method, path, nil, body ~= "" and body or nil)
  end
end
function request()
  next = next % #requests + 1
  return requests[next]
end
function done(summary, latency)
  local errors = summary.errors.status + summary.errors.timeout + summary.errors.read
  print(summary.requests / summary.duration * 1e6, latency:percentile(99) / 1000, errors)
end
"""


class LoadResult(NamedTuple):
    rate: float
    p99: float  # milliseconds


def run_load(port, key, requests, seconds=3, connections=16):
    """Cycle through `requests`: each is a path to GET, or a (path, body) pair to POST."""
    lines = [
        request if isinstance(request, str) else f"{request[0]} {json.dumps(request[1])}"
        for request in requests
    ]
    with tempfile.NamedTemporaryFile("w") as script, tempfile.NamedTemporaryFile("w") as file:
        print(_SCRIPT, file=script, flush=True)
        print(*lines, sep="\n", file=file, flush=True)
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "10s"]
        command += ["-s", script.name, "-H", f"Authorization: Bearer {key}"]
        command += [f"http://127.0.0.1:{port}", "--", file.name]
        output = subprocess.run(command, capture_output=True, text=True, check=True)
    rate, p99, errors = map(float, output.stdout.split()[-3:])
    assert not errors, f"{errors:.0f} errors on {lines[0][:200]}"
    return LoadResult(rate, p99)
