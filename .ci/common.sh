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
