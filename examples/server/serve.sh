#!/bin/sh
# One worker for each port, more than their room could hold at work. Those that are idle make way for the others.
#
#   gpu-share run --memory 6GiB -- sh examples/server/serve.sh $(seq 8001 8006)
#   curl --data-binary @page.png http://127.0.0.1:8004/
#   gpu-share status
#
# Without the outer `run` they share the whole card.
set -eu

workers=
trap 'kill $workers; wait' INT TERM
for port in "$@"; do
    gpu-share run --memory 2GiB --idle swap --label "ocr-$port" -- python "$(dirname "$0")/worker.py" "$port" &
    workers="$workers $!"
done
wait
