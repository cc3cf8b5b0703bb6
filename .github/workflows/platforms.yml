# The tests and the race on real Arm, macOS and Windows machines, which .ci/run can only emulate or stand in for.
name: platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.11", "3.13", "3.14"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os != 'Windows'
        run: |
          scripts/pronounce hello world
          scripts/test
      - if: runner.os == 'Windows'
        shell: cmd
        run: call scripts\pronounce hello world && call scripts\test

  race:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ".[onnx]" torch==2.13.0 onnxruntime psutil
      - run: rnnl info
      - name: Race against ONNX Runtime and PyTorch
        run: |
          race="python benchmarks/race.py --peers onnxruntime,torch --record runs.jsonl"
          $race --mode f32
          $race --mode train
          # Without VNNI, ONNX Runtime's int8 sums saturate. rnnl's results are still checked against PyTorch's.
          $race --mode int8 --inexact onnxruntime
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: race-${{ matrix.system }}
          path: runs.jsonl
