name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: Lint, types and tests
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The CPU build of torch goes into .venv first, which spares gigabytes of CUDA libraries.
      - run: bash .github/scripts/install.sh .venv
      - run: bash .ci/run

  ends:
    name: Python ${{ matrix.python }}, torch ${{ matrix.torch }}, pytest ${{ matrix.pytest }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.10", torch: "2.6.0", pytest: "8.0"}
          - {python: "3.13", torch: "2.14.1", pytest: "9"}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - env:
          TORCH_VERSION: ${{ matrix.torch }}
        run: bash .github/scripts/install.sh .venv
      - env:
          PYTEST: pytest==${{ matrix.pytest }}.*
        run: |
          .venv/bin/pip install --quiet ".[all]" "$PYTEST" pytest-cov pytest-timeout pytest-xdist
          .venv/bin/python -m pytest tests/world tests/plugin tests/cli/test_run.py tests/guard
          .venv/bin/python -m pytest --zero-stage=3
