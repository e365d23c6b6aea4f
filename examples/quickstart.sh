#!/bin/sh
# Installs gpu-share and PyTorch into .venv, then shows a 2 GiB cap holding: on the GPU, or on a simulated card.
set -eu
cd "$(dirname "$0")/.."

echo "Installing gpu-share and PyTorch into .venv (about 3 GB to download the first time)."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet . -r tests/requirements/pytorch.txt

export GPU_SHARE_MEMORY_LIMIT="${GPU_SHARE_MEMORY_LIMIT:-2GiB}"
echo "GPU_SHARE_MEMORY_LIMIT=$GPU_SHARE_MEMORY_LIMIT"
if .venv/bin/gpu-share show --json | grep -q '"uuid"'; then
    echo "Running on this machine's GPU."
    exec .venv/bin/gpu-share check
fi
echo "This machine has no GPU: the real PyTorch runs on a SIMULATED 8 GiB card instead."
exec .venv/bin/python tests/rig/__main__.py --framework torch -- .venv/bin/gpu-share check
