name: pytest-zero3
description: Test on a CPU runner that a change still saves whole weights under DeepSpeed ZeRO.

inputs:
  with:
    description: Requirements or checkouts to lay over the stack, separated by spaces.
    default: .
  against:
    description: >-
      The revision to judge the checkout against. On a pull request the default is its base, where
      `with` is the default too. `none` runs the checkout alone.
    default: ""
  stack:
    description: The stacks to run, separated by spaces. The default is `current`, or all of `file`.
    default: ""
  file:
    description: A matrix file of your own, or the name of a shipped one.
    default: ""
  pytest-args:
    description: Arguments for pytest, quoted as in a shell, such as `-m peft --zero-stage=3`.
    default: ""
  python-version:
    description: The Python to test with.
    default: "3.11"
  torch-version:
    description: The release of torch whose CPU build the stacks share.
    default: 2.13.0
  artifact:
    description: The name under which the results are uploaded. Leave it empty to upload nothing.
    default: zero3-results

outputs:
  results:
    description: The folder with results.json, summary.md and grid.html.
    value: ${{ steps.install.outputs.folder }}/results

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - id: install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        TORCH_VERSION: ${{ inputs.torch-version }}
      run: |
        # In a container or on a self-hosted runner, this Python cannot find its library by itself.
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        echo "libraries=$LD_LIBRARY_PATH" >> "$GITHUB_OUTPUT"
        echo "folder=$(mktemp -d "$RUNNER_TEMP/zero3.XXXXXX")" >> "$GITHUB_OUTPUT"
        # Cached stacks link to this environment, so its path must be the same in every run.
        bash "$GITHUB_ACTION_PATH/.github/scripts/install.sh" "$RUNNER_TEMP/zero3-venv"
    - uses: actions/cache@v5
      with:
        path: ${{ runner.temp }}/zero3-cache
        key: zero3-${{ runner.os }}-${{ steps.python.outputs.python-version }}-${{ inputs.torch-version }}-${{ github.job }}-${{ strategy.job-index }}-${{ github.event.pull_request.base.sha || github.sha }}
        restore-keys: zero3-${{ runner.os }}-${{ steps.python.outputs.python-version }}-${{ inputs.torch-version }}-${{ github.job }}-${{ strategy.job-index }}-
    - shell: bash
      env:
        ZERO3_CACHE_DIR: ${{ runner.temp }}/zero3-cache
        INPUT_AGAINST: ${{ inputs.against != 'none' && (inputs.against || (inputs.with == '.' && github.event.pull_request.base.sha)) || '' }}
        FOLDER: ${{ steps.install.outputs.folder }}
        LD_LIBRARY_PATH: ${{ steps.install.outputs.libraries }}
        INPUT_FILE: ${{ inputs.file }}
        INPUT_STACK: ${{ inputs.stack || (inputs.file == '' && 'current') || '' }}
        INPUT_WITH: ${{ inputs.with }}
        INPUT_PYTEST_ARGS: ${{ inputs.pytest-args }}
      run: |
        # actions/checkout fetches one commit unless it is told otherwise.
        if [ -n "$INPUT_AGAINST" ] && [ "$(git rev-parse --is-shallow-repository)" = true ]; then
          git fetch --quiet --unshallow origin "$(git rev-parse HEAD)"
        fi
        "$RUNNER_TEMP/zero3-venv/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/from_inputs.py" \
          matrix "$FOLDER/results"
    - if: ${{ !cancelled() && inputs.artifact != '' && steps.install.outcome == 'success' }}
      uses: actions/upload-artifact@v6
      with:
        # A name may be used once in a run, so the jobs of a matrix number the default one.
        name: ${{ inputs.artifact == 'zero3-results' && strategy.job-total > 1 && format('zero3-results-{0}', strategy.job-index) || inputs.artifact }}
        path: ${{ steps.install.outputs.folder }}/results
