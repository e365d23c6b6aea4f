#!/bin/sh
# Sets up what the tests need, then runs tox: ruff, mypy, and the tests on the built wheel.
# Needs Linux on x86-64, Python 3.11 or later, and a C compiler. Arguments go to tox.
set -eu
cd "$(dirname "$0")/.."

if [ ! -x .venv-tox/bin/tox ]; then
    "${PYTHON:-python3}" -m venv .venv-tox
    .venv-tox/bin/python -m pip install --quiet "tox>=4.21"
fi
exec .venv-tox/bin/tox run "$@"
