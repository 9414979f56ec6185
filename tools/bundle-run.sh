#!/usr/bin/env bash
# Runs attnd from a bundle. The server and the C++ tests need only glibc and the GPU's driver.
# The rest uses this machine's python3 with numpy, ml_dtypes, grpcio and protobuf; the benchmark
# also needs Python 3.12 or later and PyTorch, and the Python tests those and pytest.
set -euo pipefail
shopt -s nullglob

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
export PYTHONPATH=$here/python:$here/lib${PYTHONPATH:+:$PYTHONPATH}
export ATTND_SERVER=$here/bin/attnd

# A process has one libstdc++, and Python would load the system's, which may be too old for ours.
python=(env "LD_PRELOAD=$here/lib/libstdc++.so.6${LD_PRELOAD:+:$LD_PRELOAD}" python3)

run_tests() {
  local name failed=()
  (($#)) || set -- "$here"/bin/*_test python
  cd "$here"
  for name in "${@##*/}"; do
    echo "== $name"
    if [[ $name == python ]]; then
      "${python[@]}" -m pytest tests || failed+=("$name")
    else
      "bin/$name" --gtest_brief=1 || failed+=("$name")
    fi
  done
  ((${#failed[@]} == 0)) || { echo "FAILED: ${failed[*]}" && exit 1; }
  echo "passed: ${*##*/}"
}

case ${1:-} in
  demo) exec python3 "$here/demo/demo.py" --server "$ATTND_SERVER" "${@:2}" ;;
  serve) exec "$ATTND_SERVER" "${@:2}" ;;
  bench) exec "${python[@]}" "$here/bench/kernels/run.py" "${@:2}" ;;
  load) exec "$here/bin/attnd-load" "${@:2}" ;;
  serving) exec python3 "$here/bench/server/serving.py" --programs "$here/bin" "${@:2}" ;;
  test) run_tests "${@:2}" ;;
  *)
    echo "usage: ./run demo | serve | load | serving [FLAG...] | bench [ROW...] | test [PROGRAM...]" >&2
    exit 2
    ;;
esac
