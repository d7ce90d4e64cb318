# Sourced by the steps of .ci/run, which work from the repository's root after `make test`.
set -euo pipefail
root=$PWD
export PATH="$root/.venv/bin:$PATH"

# usage: need PROGRAM PACKAGE
need() {
  command -v "$1" >/dev/null && return
  local sudo=
  [ "$(id -u)" = 0 ] || sudo=sudo
  $sudo apt-get update -qq
  $sudo apt-get install -y -qq "$2" >/dev/null
}

# Builds another copy of cpu_native's module, for pytest's --native-module.
# usage: build_module DIRECTORY CMAKE_OPTION...
build_module() {
  cmake -S plugins/cpu_native/csrc -B "$1" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
    -DPython_EXECUTABLE="$root/.venv/bin/python" -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" \
    "${@:2}"
  cmake --build "$1" -j "$(nproc)" -- --quiet
}
