name: GPU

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
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # With no usable GPU this stops, rather than falling back to the CPU.
      - run: python3 dev.py gpu --report "$RUNNER_TEMP/gpu-report.json"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: gpu-results
          path: ${{ runner.temp }}/gpu-report.json
