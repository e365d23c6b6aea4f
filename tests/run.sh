#!/bin/sh
# Sets up what the tests need, then runs tox: ruff, mypy, and the tests on the built wheel.
# Needs Linux on x86-64, Python 3.11 or later, and a C compiler. Arguments go to tox.
# `tests/run.sh quick` leaves out the tests that need a framework or a browser, and installs neither.
set -eu
cd "$(dirname "$0")/.."

if [ "${1:-}" = quick ]; then
    shift
    set -- -e lint,types,quick "$@"
# The profiler's HTML page is tested in a real browser.
elif ! command -v chromium >/dev/null && ! command -v chromium-browser >/dev/null && ! command -v google-chrome >/dev/null; then
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium
    else
        echo "The browser tests will fail without Chromium. Install it, as in: sudo apt-get install chromium" >&2
    fi
fi
if [ ! -x .venv-tox/bin/tox ]; then
    "${PYTHON:-python3}" -m venv .venv-tox
    .venv-tox/bin/python -m pip install --quiet "tox>=4.21"
fi
exec .venv-tox/bin/tox run "$@"
