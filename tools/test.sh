# The stages of ./run test. Needs tools/environment.sh and tools/build.sh.
# shellcheck shell=bash
: "${root:?}" "${cache:?}" "${jobs:?}"

stages=(lint demo cpp python tidy asan tsan)

# sources PATTERN: our files whose path matches, committed or not.
sources() {
  find . -type d \( -name build -o -name '.*' ! -name . ! -name .ci \) -prune -o \
    -type f -regextype posix-extended -regex "$1" -print | sort
}

stage_lint() {
  use_client tools/requirements-dev.txt
  local status=0 files folder
  mapfile -t files < <(sources '.*\.(h|cc|cu|cuh)')
  clang-format --dry-run --Werror "${files[@]}" || status=1
  mapfile -t files < <(sources '.*(\.sh|/run)')
  shellcheck --external-sources "${files[@]}" || status=1
  ruff check || status=1
  ruff format --check || status=1
  # Scripts in different folders may share a name, so each folder is a program of its own.
  # The cache serves all clones, one at a time: most of a first run goes to PyTorch's types.
  for folder in client/python/{src,setup.py} client/examples demo bench/{kernels,server,plots} tools; do
    flock "$cache/mypy.lock" mypy --cache-dir "$cache/mypy" "$folder" || status=1
  done
  return "$status"
}

stage_tidy() {
  local files
  mapfile -t files < <(sources '.*\.(cc|cu)')
  build_with_tests attnd_proto attnd_fuzz_proto attnd_kserve_proto attnd_load_proto
  python tools/tidy.py --build "${build:?}" --cache "$cache/tidy" --jobs "$jobs" "${files[@]}"
}

# CTest sees only whole programs, so what GoogleTest skipped inside them comes from its log.
run_ctest() {
  ctest --test-dir "$build" --parallel "$jobs" --output-on-failure --no-tests=error \
    --timeout 900 "$@"
  awk '/ Test: / { program = $NF }
       after_skip { skipped[program ": " $0]++ }
       { after_skip = /: Skipped$/ }
       END { for (why in skipped) print "SKIPPED " skipped[why] " in " why }' \
    "$build/Testing/Temporary/LastTest.log" | sort
}

# A worker takes whole files, whose tests share fixtures. Each worker loads PyTorch and models, so
# there are four at most, and its idle OpenMP threads would spin on the others' cores.
run_pytest() {
  OMP_NUM_THREADS=1 pytest --numprocesses "$jobs" --maxprocesses 4 --dist loadfile \
    --no-loadscope-reorder "$@"
}

# A new user's first command, and the only build with just the packages of environment.yml.
stage_demo() { ATTND_CUDA=0 ./run demo; }

stage_cpp() {
  build_with_tests all
  run_ctest
}

stage_python() {
  build_with_tests attnd attnd-load attnd_bench echo_server
  use_client tools/requirements-dev.txt
  # conda-forge ships ggml only inside programs. It is pinned, as ctypes cannot see a signature change.
  use_package 'llama.cpp=9222=cpu*'
  export ATTND_GGML_LIBRARY=${package:?}/lib/libggml-cpu.so
  use_package nginx=1.31
  export ATTND_NGINX=$package/sbin/nginx
  use_package seaweedfs=4
  export ATTND_WEED=$package/bin/weed
  use_release
  ATTND_SERVER=$build/bin/attnd PYTHONPATH=$build/lib REQUIRE_ORACLES=1 run_pytest tests
}

# run_sanitized NAME SANITIZERS TEST_PATTERN [CMAKE_OPTION...]: builds only the test programs that match.
run_sanitized() {
  local tests
  configure "$1" -DATTND_TESTS=ON -DATTND_SANITIZE="$2" "${@:4}"
  # Brings the list of tests up to date.
  compile build.ninja
  mapfile -t tests < <(ctest --test-dir "$build" --show-only -R "$3" | sed -n 's/^ *Test *#.*: //p')
  compile "${tests[@]}"
  # These builds have no CUDA.
  REQUIRE_GPU=0 run_ctest -R "$3"
}

# By Clang, so that the fuzzer shares the tests' objects. Unlike GCC, it needs telling where the
# environment's libraries are. The contract's float16 cases move the same bytes as its bfloat16 ones.
stage_asan() {
  GTEST_FILTER='-*Contract.*/float16' UBSAN_OPTIONS=print_stacktrace=1 \
    LSAN_OPTIONS=suppressions=$root/tools/lsan-suppressions.txt \
    run_sanitized asan address,undefined '_test$' \
    -DCMAKE_C_COMPILER=clang-22 -DCMAKE_CXX_COMPILER=clang++-22 -DCMAKE_BUILD_RPATH="${prefix:?}/lib"
}

stage_tsan() { run_sanitized tsan thread '^(engine_|thread_pool)'; }

# Runs every stage even if one fails, so that one run shows all that is wrong.
command_test() {
  local stage started status summary=() failed=0
  (($#)) || set -- "${stages[@]}"
  for stage; do
    [[ " ${stages[*]} " == *" $stage "* ]] || die "no stage '$stage'; choose from: ${stages[*]}"
  done
  use_environment cuda dev
  cd "$root" || exit
  for stage; do
    say "Stage $stage"
    started=$SECONDS
    # Not `if` or `||`, which would turn off errexit inside the stage.
    set +e
    (
      set -e
      "stage_$stage"
    )
    status=$?
    set -e
    if ((status == 0)); then status=passed; else status=FAILED failed=1; fi
    summary+=("$stage" "$status" $((SECONDS - started)))
  done
  echo
  printf '%-8s %s %5d s\n' "${summary[@]}"
  return "$failed"
}
