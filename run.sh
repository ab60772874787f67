#!/usr/bin/env bash
# ./run.sh        set up .venv, train on hopper-medium-sim, evaluate with and without the expert prompt
# ./run.sh test   set up .venv, run the tests (further arguments go to pytest)
set -euo pipefail
cd "$(dirname "$0")"

case "${1:-}" in
  "" | test) ;;
  *) echo "usage: ./run.sh [test]" >&2; exit 2 ;;
esac

if [ ! -x .venv/bin/pip ]; then
  python="${PYTHON:-python3}"
  "$python" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("error: set PYTHON to Python 3.11 or later")'
  "$python" -m venv .venv
fi
install() { echo "installing $*" >&2; .venv/bin/pip install --quiet --disable-pip-version-check "$@"; }
install -r requirements.txt

if [ "${1:-}" = test ]; then
  install -r requirements-dev.txt
  OPENBLAS_NUM_THREADS=1 exec .venv/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal "${@:2}"
fi
.venv/bin/python train.py --env hopper-medium-sim --resume
.venv/bin/python evaluate.py runs/hopper-medium-sim-seed0 --icl
