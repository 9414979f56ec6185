# Configures and compiles the folders under build/. Needs tools/environment.sh.
# shellcheck shell=bash
: "${root:?}" "${cache:?}"

# With paths made relative to the clone, one clone's objects serve all others.
export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
# nproc would heed these, which are set for a model's threads.
jobs=${ATTND_JOBS:-$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)}

# Whether there is a GPU whose driver can run what the toolkit builds. Warns if it is too old.
has_usable_gpu() {
  [[ $(nvidia-smi --list-gpus 2>/dev/null) == GPU* ]] || return 1
  local needed banner='NVIDIA-SMI ([0-9.]+).* CUDA (UMD )?Version: (([0-9]+)\.[0-9]+)'
  needed=$(sed -n 's/^  - cuda-nvcc=\([0-9]*\).*/\1/p' "$root/tools/environment-cuda.yml")
  if [[ $(nvidia-smi) =~ $banner ]] && ((BASH_REMATCH[4] < needed)); then
    echo "run: warning: building for the CPU, because the NVIDIA driver is too old:" \
      "${BASH_REMATCH[1]} is for CUDA ${BASH_REMATCH[3]}," \
      "and attnd needs one for CUDA $needed or later" >&2
    return 1
  fi
}

wants_cuda() {
  case ${ATTND_CUDA:-auto} in
    1) true ;;
    0) false ;;
    auto) has_usable_gpu ;;
    *) die "ATTND_CUDA is '$ATTND_CUDA', but must be 0, 1 or auto" ;;
  esac
}

# configure NAME [CMAKE_OPTION...]: sets $build to build/NAME.
configure() {
  build=$root/build/$1
  CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache \
    ensure "$build" "$root ${prefix:?} $*" \
    cmake -S "$root" -B "$build" -G Ninja --log-level=WARNING "${@:2}"
}

# compile TARGET...
compile() {
  say "Building $* in $build"
  cmake --build "$build" --parallel "$jobs" --target "$@" >&2
}

# build_program TARGET: with CUDA only where the server would use it.
build_program() {
  if wants_cuda; then
    use_environment cuda
    configure cuda -DATTND_CUDA=ON
  else
    use_environment
    configure cpu
  fi
  compile "$1"
}

# build_with_tests TARGET...: needs the environment with cuda and dev.
build_with_tests() {
  configure test -DATTND_CUDA=ON -DATTND_TESTS=ON -DCMAKE_COMPILE_WARNING_AS_ERROR=ON
  compile "$@"
}
