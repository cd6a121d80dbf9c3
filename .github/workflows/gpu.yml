name: Multi-GPU

# Never on pull requests: a self-hosted runner must not run a stranger's code.
on:
  schedule:
    - cron: "47 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: gpu

jobs:
  cuda:
    # Nightly only once the repository variable says that such a runner exists.
    if: ${{ github.event_name == 'workflow_dispatch' || vars.ZERO3_GPU_RUNNER == 'true' }}
    runs-on: [self-hosted, linux, multi-gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: |
          nvidia-smi
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet . hypothesis unearth uv
      - env:
          INPUT_STACK: current latest
          # With fewer than two GPUs this stops, rather than falling back to the CPU.
          INPUT_PYTEST_ARGS: --zero-device=cuda --zero-world-size=2
        run: |
          "$RUNNER_TEMP/venv/bin/python" .github/scripts/from_inputs.py matrix "$RUNNER_TEMP/results"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: gpu-results
          path: ${{ runner.temp }}/results
