#!/usr/bin/env bash
# Install zero3 from this checkout into a new environment at $1, with the CPU build of torch.
# The libraries under test are not needed there: each stack brings its own.
set -euo pipefail

checkout=$(cd -- "$(dirname -- "$0")/../.." && pwd)
"${PYTHON:-python}" -m venv "$1"
"$1/bin/pip" install --quiet uv
"$1/bin/uv" pip install --quiet --python "$1/bin/python" --torch-backend=cpu \
  "torch==${TORCH_VERSION:-2.13.0}"
"$1/bin/pip" install --quiet "$checkout" hypothesis unearth uv
