# Sourced by the checks that start an installed warmpix. PYTHON needs warmpix's dependencies.
set -euo pipefail
cd "$(dirname "$0")/.."
repo=$PWD
python=${PYTHON:-$repo/.venv/bin/python}
work=$(mktemp -d)
chmod 755 "$work"
server=
trap '[ -z "$server" ] || { kill "$server"; wait "$server"; } || true; rm -rf --one-file-system "$work"' EXIT

free_port() {
  "$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

# Signals the server, or the process given, and fails unless the server then exits 0.
stop_server() {
  local stopping=$server
  kill "${1:-$server}"
  server=
  wait "$stopping"
}
