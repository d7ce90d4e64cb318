#!/usr/bin/env bash
# Installs the example plugin as a stranger would, uses it, and removes it.
# Usage: examples/check.sh PYTHON, where PYTHON has Treadle with its dev extra, and pip.
set -euo pipefail

python=${1:?Name a Python interpreter that has Treadle installed.}
examples=$(cd "$(dirname "$0")" && pwd)

trap '"$python" -m pip uninstall --quiet --yes treadle-grouped-matmul' EXIT
"$python" -m pip install --quiet --no-deps "$examples/grouped_matmul"
"$python" -m pytest -q "$examples/test_installed_plugin.py" "$examples/grouped_matmul/tests"
