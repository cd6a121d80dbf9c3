name: Version matrix

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  files:
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - id: list
        shell: bash
        run: |
          names=$(python3 -c 'import json, pathlib
          print(json.dumps(sorted(p.stem for p in pathlib.Path("matrices").glob("*.toml"))))')
          echo "names=$names" >> "$GITHUB_OUTPUT"

  run:
    name: ${{ matrix.file }}
    needs: files
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        file: ${{ fromJSON(needs.files.outputs.names) }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./
        with:
          file: ${{ matrix.file }}
          with: ""
          artifact: stack-${{ matrix.file }}

  examples:
    name: The five reports, on their own versions
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash .github/scripts/install.sh .venv
      - run: .venv/bin/python -m pytest examples
      - run: .venv/bin/zero3 matrix -- tests/patching/test_targets.py
      - run: TEST_ALL_STACKS=1 .venv/bin/python -m pytest tests/harm/test_hub.py

  scripts:
    name: Posted commands on other stacks, all advice, and the slowest worlds
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash .github/scripts/install.sh .venv
      - run: TEST_ALL=1 .venv/bin/python -m pytest tests/script tests/cli tests/world tests/test_*.py

  sweeps:
    name: Every architecture, adapter method and trainer
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash .github/scripts/install.sh .venv
      - run: .venv/bin/python -m pytest pytest_zero3/suite/sweeps --zero-stage=3 --zero-report=sweeps.json
      - if: ${{ !cancelled() }}
        run: .venv/bin/python docs/support.py sweeps.json && cat docs/support.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        run: |
          TEST_ALL=1 .venv/bin/python -m pytest tests/weights/test_architectures.py tests/tiny \
            tests/suite/test_rescue_and_guard.py

  grid:
    needs: run
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v7
        with:
          pattern: stack-*
          path: results
      # Drawing the grid needs neither torch nor deepspeed.
      - run: pip install --no-deps . filelock packaging psutil && pip install jinja2 rich
      - shell: bash
        run: >
          zero3 matrix --from results/*/results.json
          --json grid/results.json --html grid/grid.html --markdown "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: grid
          path: grid
