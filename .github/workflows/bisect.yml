name: Bisect

on:
  workflow_dispatch:
    inputs:
      package:
        description: The package to vary
        required: true
        default: peft
      good:
        description: A version or git revision where the tests pass
        required: true
      bad:
        description: A version or git revision where they fail
        required: true
      repo:
        description: The URL of its git repository, to narrow to a commit
      stack:
        description: The stack that fixes the other packages
        required: true
        default: current
      with:
        description: Further requirements, separated by spaces
      pytest-args:
        description: Arguments for pytest, quoted as in a shell
        required: true
        default: --zero-stage=3 -k test_modules_to_save_are_whole
      repeat:
        description: Runs of each probe, for a flaky fault
        default: "1"

permissions:
  contents: read

jobs:
  bisect:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash .github/scripts/install.sh "$RUNNER_TEMP/venv"
      - env:
          INPUT_PACKAGE: ${{ inputs.package }}
          INPUT_GOOD: ${{ inputs.good }}
          INPUT_BAD: ${{ inputs.bad }}
          INPUT_REPO: ${{ inputs.repo }}
          INPUT_STACK: ${{ inputs.stack }}
          INPUT_WITH: ${{ inputs.with }}
          INPUT_PYTEST_ARGS: ${{ inputs.pytest-args }}
          INPUT_REPEAT: ${{ inputs.repeat }}
        run: |
          "$RUNNER_TEMP/venv/bin/python" .github/scripts/from_inputs.py bisect "$RUNNER_TEMP/results"
      - if: ${{ always() }}
        uses: actions/upload-artifact@v6
        with:
          name: bisect
          path: ${{ runner.temp }}/results
