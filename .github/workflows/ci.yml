name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      PYTHON: python
      # The CPU build for the main environment. The CUDA build, for the emulated driver, comes from PyPI.
      TORCH: torch==2.13.0+cpu
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      CUDA_TORCH: torch===2.14.1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Let the tests of attach trace their own processes
        run: sudo sysctl kernel.yama.ptrace_scope=0
      - run: bash .ci/run
