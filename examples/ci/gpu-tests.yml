# Copy to .github/workflows/. Several runners of one machine may run it at once: a job waits until its 8 GiB are free.
name: GPU tests

on:
  push:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60 # waiting for room counts
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        # Your requirements name gpu-share and PyTorch. The runner needs a C compiler, to build the guard.
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install -r requirements.txt pytest pytest-xdist
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Test
        run: >
          pytest -n auto --gpu-memory 8GiB --require-gpu
          --gpu-memory-report --gpu-memory-leaks --junitxml=gpu-tests.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu-tests
          path: gpu-tests.xml
